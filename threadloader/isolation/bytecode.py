"""Reads from a function's bytecode how it uses its variables, and renames some of them.

Source is not always there (notebooks, `python -c`), and the stack's layout changes with every
Python. So expressions are told apart by position: `a`, `a.b`, `a.b[0]` and `a.b[0]()` all start at
the same line and column.
"""

import dis
import itertools
import types
from collections.abc import Iterator, Set
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

CALL, ITEM = "()", "[]"  # steps of a path; a constant string key is written "[key]"

_SCOPES = {"GLOBAL": "global", "DEREF": "local", "FAST": "local"}
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_LITERALS = ("BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_LIST", "BUILD_SET")


class Action(Enum):
    READ = auto()
    DISCARD = auto()  # a call whose result is not used
    ASSIGN = auto()  # or delete
    INCREMENT = auto()  # += and -=
    UPDATE = auto()  # any other augmented assignment
    INITIALISE = auto()  # a local variable is assigned a new list, dict or set


@dataclass
class Access:
    """One expression, such as `self.rows[i].append(x)`: ("self", "rows", "[]", "append", "()")."""

    is_global: bool
    path: tuple[str, ...]
    line: int | None
    action: Action = Action.READ
    store: tuple[int, int] | None = None  # which code object and offset assigns its attribute


class Import(NamedTuple):
    variable: str
    module: str
    attribute: str | None


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code itself, and that of the functions, lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Every global, attribute and string constant that the code mentions."""
    found = (name for each in nested_code(code) for name in (*each.co_names, *each.co_consts))
    return frozenset(name for name in found if type(name) is str)


@lru_cache(maxsize=4096)
def accesses_in(code: types.CodeType) -> list[Access]:
    parsed = (_Parser(each, number) for number, each in enumerate(nested_code(code)))
    return [access for parser in parsed for access in parser.accesses]


@lru_cache(maxsize=4096)
def imports_in(code: types.CodeType) -> list[Import]:
    """The import statements inside a function. A relative one's module starts with dots."""
    found, module, attribute, pending = [], "", None, False
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for number, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            module, attribute, pending = "." * steps[number - 2].argval + step.argval, None, True
        elif step.opname == "IMPORT_FROM":
            attribute, pending = step.argval, True
        elif pending and step.opname.startswith("STORE_"):
            variable = step.argval if isinstance(step.argval, str) else step.argval[0]
            is_package = attribute is None and module.startswith(f"{variable}.")
            found.append(Import(variable, variable if is_package else module, attribute))
            pending = False
    return found


class _Parser:
    def __init__(self, code: types.CodeType, number: int) -> None:
        self.accesses: list[Access] = []
        self._number = number
        self._open: dict[Any, Access] = {}  # by where they start
        self._unplaced: Access | None = None  # the second name of a fused pair has no position
        self._on_top: Access | None = None  # what the last instruction left on the stack
        self._previous: Any = None
        for step in dis.get_instructions(code):
            if step.opname not in ("EXTENDED_ARG", "COPY", "SWAP", "PRECALL"):
                self._on_top, self._previous = self._parse(step), step

    def _parse(self, step: Any) -> Access | None:
        name, start = step.opname, (step.positions.lineno, step.positions.col_offset)
        verb, _, noun = name.partition("_")
        if noun.partition("_")[0] in _SCOPES:
            return self._variables(step, start)
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            return self._extend(self._on_top or self._begin("", start), step.argval, start)
        if name in ("STORE_ATTR", "DELETE_ATTR"):
            access = self._assign(self._on_top or self._at(start), step.argval)
            access.store = self._number, step.offset
        elif noun in ("SUBSCR", "SLICE") and verb in ("STORE", "DELETE"):
            self._assign(self._at(start), self._item())
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, step.argrepr) == (
            "BINARY_OP",
            ITEM,
        ):
            return self._extend(self._at(start), self._item(), start)
        elif name == "BINARY_OP" and step.argrepr.endswith("="):
            counts = step.argrepr in ("+=", "-=")
            self._at(start).action = Action.INCREMENT if counts else Action.UPDATE
        elif name in _CALLS and start in self._open:
            return self._extend(self._open[start], CALL, start)
        elif name == "POP_TOP" and self._on_top and self._on_top.path[-1] == CALL:
            self._on_top.action = Action.DISCARD
        return None

    def _variables(self, step: Any, start: Any) -> Access | None:
        """Begins an Access for each variable that an instruction loads or stores.

        From Python 3.13 on, one instruction may load or store two local variables.
        """
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        access = None
        for number, (verb, name) in enumerate(zip(verbs, names, strict=False)):
            known = None if number else self._open.get(start)
            if verb != "LOAD" and known and known.path == (name,) and known.action in _AUGMENTED:
                continue
            access = self._begin(name, start, "GLOBAL" in step.opname, is_placed=not number)
            if verb != "LOAD":
                is_new = self._previous and self._previous.opname in _LITERALS
                is_local = "FAST" in step.opname and not number
                access.action = Action.INITIALISE if is_new and is_local else Action.ASSIGN
                access = None
        return access

    def _begin(
        self, name: str, start: Any, is_global: bool = False, is_placed: bool = True
    ) -> Access:
        access = Access(is_global, (name,), start[0])
        self.accesses.append(access)
        if is_placed:
            self._open[start] = access
        else:
            self._unplaced = access
        return access

    def _at(self, start: Any) -> Access:
        if start not in self._open:
            self._open[start] = self._unplaced or self._begin("", start)
            self._unplaced = None
        return self._open[start]

    def _extend(self, access: Access, step: str, start: Any) -> Access:
        access.path += (step,)
        self._open[start] = access  # a call on a later line starts at its method's name
        if access is self._unplaced:
            self._unplaced = None
        return access

    def _assign(self, access: Access, step: str) -> Access:
        if access.action not in _AUGMENTED:  # which have read the same step already
            access.path += (step,)
            access.action = Action.ASSIGN
        return access

    def _item(self) -> str:
        is_key = self._previous.opname == "LOAD_CONST" and type(self._previous.argval) is str
        return f"[{self._previous.argval}]" if is_key else ITEM


_AUGMENTED = (Action.INCREMENT, Action.UPDATE)


def with_suffix(
    code: types.CodeType, suffix: str, globals_: Set[str], stores: Set[tuple[int, int]]
) -> types.CodeType:
    """A copy of `code` with `suffix` after these globals and the attributes of these stores."""
    numbers = itertools.count()

    def rename(code: types.CodeType) -> types.CodeType:
        number, names, raw = next(numbers), list(code.co_names), bytearray(code.co_code)
        renamed, kept = [], set()
        for step in _named_instructions(code):
            opname, offset, name, _ = step
            if (opname.endswith("_GLOBAL") and name in globals_) or (number, offset) in stores:
                renamed.append(step)
            else:
                kept.add(name)
        for opname, offset, name, argument in renamed:
            if name not in kept:
                names[code.co_names.index(name)] = name + suffix
                continue
            # As in `self.transform or transform`, where both share one entry of the table.
            if name + suffix not in names:
                names.append(name + suffix)
            index = names.index(name + suffix)
            # LOAD_GLOBAL keeps a flag in its lowest bit.
            new = index << 1 | argument & 1 if opname == "LOAD_GLOBAL" else index
            if new > 255 and argument < 256:
                raise OverflowError(
                    f"{code.co_qualname} is too long for each worker to be given its own global "
                    f"{name}. Rename that global, so that no attribute there has the same name."
                )
            raw[offset + 1] = new & 255
            if argument > 255:
                raw[offset - 1] = new >> 8
        constants = [rename(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
        return code.replace(co_code=bytes(raw), co_names=tuple(names), co_consts=tuple(constants))

    return rename(code)


@lru_cache(maxsize=4096)
def _named_instructions(code: types.CodeType) -> list[tuple[str, int, str, int]]:
    steps = (step for step in dis.get_instructions(code) if step.opcode in dis.hasname)
    return [(step.opname, step.offset, step.argval, step.arg or 0) for step in steps]
