"""Rewrites a worker's code so that it reads and assigns some attributes through hooks.

Python offers no other way to see an assignment to a class's attribute. Each new sequence of
instructions fits in the place of the old one and its inline caches, so that no jump moves.
"""

import dis
import re
import sys
import types
from collections.abc import Callable, Iterator, Set
from functools import lru_cache
from typing import Any

_OP = dis.opmap
_METHOD_FLAG = sys.version_info >= (3, 12)  # before, LOAD_METHOD was an instruction of its own
_LOADS = {_OP["LOAD_ATTR"]} if _METHOD_FLAG else {_OP["LOAD_ATTR"], _OP["LOAD_METHOD"]}
_AFTER_METHOD = [("PUSH_NULL", 0)] + [("SWAP", 2)] * (sys.version_info < (3, 13))
_MATRIX_MULTIPLY = 4


class _Hook:
    """`hook @ obj` reads the attribute, and `hook[obj] = value` assigns it."""

    __slots__ = ("name", "load", "store")

    def __init__(self, name: str, load: Callable[..., Any], store: Callable[..., None]) -> None:
        self.name, self.load, self.store = name, load, store

    def __matmul__(self, owner: Any) -> Any:
        return self.load(owner, self.name)

    def __setitem__(self, owner: Any, value: Any) -> None:
        self.store(owner, self.name, value)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=16384)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """Every global, attribute and module that it or a function inside it mentions, in order."""
    return tuple(dict.fromkeys(name for each in _nested(code) for name in each.co_names))


@lru_cache(maxsize=16384)
def globals_needed_early(code: types.CodeType) -> list[str]:
    """Those that it deletes, and those that pandas looks up for an `@name` in a query."""
    deleting = (each for each in _nested(code) if _OP["DELETE_GLOBAL"] in each.co_code[::2])
    steps = (step for each in deleting for step in dis.get_instructions(each))
    texts = (text for each in _nested(code) for text in each.co_consts if type(text) is str)
    queried = re.findall(r"@(\w+)", " ".join(texts)) if "query" in names_in(code) else []
    return [step.argval for step in steps if step.opname == "DELETE_GLOBAL"] + queried


def _instructions(raw: bytes) -> list[tuple[int, int, int]]:
    """Each instruction's start, opcode and argument. Its prefixes and caches are part of it."""
    found, start, argument = [], None, 0
    for offset in range(0, len(raw), 2):
        if opcode := raw[offset]:
            start, argument = offset if start is None else start, argument << 8 | raw[offset + 1]
            if opcode != dis.EXTENDED_ARG:
                found.append((start, opcode, argument))
                start, argument = None, 0
    return found


def _assemble(steps: list[tuple[str, int]]) -> bytes:
    sizes: Any = dis._inline_cache_entries  # type: ignore[attr-defined]
    raw = b""
    for name, argument in steps:
        if argument > 255:
            raw += bytes([dis.EXTENDED_ARG, argument >> 8])
        caches = sizes.get(name, 0) if isinstance(sizes, dict) else sizes[_OP[name]]
        raw += bytes([_OP[name], argument & 255]) + bytes(2 * caches)
    return raw


def _loads_self(code: types.CodeType, opcode: int, argument: int) -> bool:
    name = dis.opname[opcode]
    variable = argument & 15 if name.count("FAST") == 2 else argument
    return "LOAD_FAST" in name and variable == 0 and code.co_varnames[:1] == ("self",)


def with_hooks(code: types.CodeType, loaded: Set[str], load: Any, store: Any) -> types.CodeType:
    """A copy of `code` that calls `load` for these attributes, and `store` for all but self's."""
    constants = [
        with_hooks(each, loaded, load, store) if isinstance(each, types.CodeType) else each
        for each in code.co_consts
    ]
    raw, places = bytearray(code.co_code), dict[str, int]()
    found = _instructions(code.co_code)
    for before, (start, opcode, argument), after in zip(found, found[1:], found[2:], strict=False):
        if opcode == _OP["STORE_ATTR"] and not _loads_self(code, *before[1:]):
            name, steps = code.co_names[argument], [("STORE_SUBSCR", 0)]
        elif opcode in _LOADS and (name := code.co_names[argument >> _METHOD_FLAG]) in loaded:
            is_method = argument & 1 if _METHOD_FLAG else opcode == _OP["LOAD_METHOD"]
            steps = [("BINARY_OP", _MATRIX_MULTIPLY), *_AFTER_METHOD * is_method]
        else:
            continue
        if name not in places:
            places[name] = len(constants)
            constants.append(_Hook(name, load, store))
        new = _assemble([("LOAD_CONST", places[name]), ("SWAP", 2), *steps])
        padding = (after[0] - start - len(new)) // 2
        assert padding >= 0, f"this Python has no room for a hook in {code.co_qualname}"
        raw[start : after[0]] = new + bytes([_OP["NOP"], 0]) * padding
    return code.replace(
        co_code=bytes(raw), co_consts=tuple(constants), co_stacksize=code.co_stacksize + 1
    )
