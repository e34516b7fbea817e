"""Summarises what a function does to a variable: reads it, appends to it, overwrites it."""

import types
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from enum import Flag, auto
from functools import lru_cache
from typing import Any, NamedTuple

from .bytecode import CALL, Access, Action, accesses_in

_APPENDING = frozenset({"append", "appendleft", "extend", "put", "put_nowait", "add_"})
_OVERWRITING = frozenset(
    {"add", "clear", "discard", "fill", "insert", "remove", "reverse", "rotate", "sort", "update"}
)
_EDITING_FUNCTIONS = frozenset({"heappop", "heappushpop", "heapreplace", "setattr", "shuffle"})
_TAKING = frozenset({"pop", "popitem", "popleft", "setdefault"})
_LOGGING = frozenset({"print", "debug", "info", "warning", "warn", "error", "exception"})
# As statements, these calls leave their arguments as they are.
_HARMLESS = _LOGGING | {"close", "manual_seed", "next", "seed", "seek", "sleep", "wait"}


class Effect(Flag):
    NONE = 0
    READ = auto()  # an item, an attribute or a method's result
    ESCAPE = auto()  # the object itself is passed on, tested or iterated over
    CALL = auto()  # a method is called for its side effect
    ACCUMULATE = auto()  # append() or +=, as reports to the main thread do
    OVERWRITE = auto()  # any other change in place
    REBIND = auto()  # the variable is assigned another object

    OBSERVE = READ | ESCAPE
    WRITE = ACCUMULATE | OVERWRITE | REBIND


class Use(NamedTuple):
    """One expression, seen from a variable in it. `steps` is what follows the variable's name."""

    steps: tuple[str, ...]
    access: Access
    function: Any  # in which it stands

    @property
    def effect(self) -> Effect:
        steps, action = self.steps, self.access.action
        if action is Action.INCREMENT:
            return Effect.ACCUMULATE
        if action not in (Action.READ, Action.DISCARD):
            return Effect.OVERWRITE if steps or action is Action.UPDATE else Effect.REBIND
        if not steps:
            return Effect.ESCAPE
        result = Effect.READ if self.uses_result else Effect.NONE
        method = steps[-2] if steps[-1] == CALL and len(steps) > 1 else ""
        if method in _APPENDING:
            return Effect.ACCUMULATE
        if method in _OVERWRITING:
            return Effect.OVERWRITE
        if _TAKING.intersection(steps) or _is_in_place(method):
            return Effect.OVERWRITE | result
        return result or Effect.CALL

    @property
    def uses_result(self) -> bool:
        return self.access.action is Action.READ

    @property
    def line(self) -> tuple[Any, int | None]:
        return self.function.__code__, self.access.line

    @property
    def is_logged(self) -> bool:
        return any(map(self.is_beside, _LOGGING))

    def is_beside(self, name: str) -> bool:
        """Whether its line also calls a function or method of this name."""
        others = accesses_in(self.function.__code__)
        return any(a.line == self.access.line and _callee(a) == name for a in others)


def effect_of(uses: Iterable[Use]) -> Effect:
    total = Effect.NONE
    for use in uses:
        total |= use.effect
    return total


def parameter_uses(function: types.FunctionType, position: int) -> list[Use]:
    code = function.__code__
    name = code.co_varnames[: code.co_argcount][position : position + 1]
    return [
        Use(access.path[1:], access, function)
        for access in significant_accesses(code)
        if access.path[:1] == name and not access.is_global
    ]


def edits_its_arguments(method: types.FunctionType) -> bool:
    positions = range(1, method.__code__.co_argcount)
    uses = (use for position in positions for use in parameter_uses(method, position))
    return any(use.effect & (Effect.OVERWRITE | Effect.ACCUMULATE) for use in uses)


def _is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.endswith("__")  # torch's convention


def _callee(access: Access) -> str | None:
    return access.path[-2] if access.path[-1] == CALL else None


def _is_local_store(access: Access) -> bool:
    return len(access.path) == 1 and not access.is_global and access.action is Action.ASSIGN


@lru_cache(maxsize=4096)
def significant_accesses(code: types.CodeType) -> list[Access]:
    """The accesses less the reads that cannot reach a sample, plus those made through aliases."""
    lines, kept, aliases = defaultdict(list), [], {}
    for access in accesses_in(code):
        lines[access.line].append(access)
    for line in lines.values():
        stores = [access for access in line if access.action is Action.ASSIGN]
        calls = [_callee(access) for access in line if access.action is Action.DISCARD]
        is_logged = any(name in _LOGGING or name == "next" for name in calls)
        # What comes after the store, as it may after a semicolon, reads what was stored.
        feeding = line[: line.index(stores[0])] if len(stores) == 1 else []
        kept += [
            access
            for number, access in enumerate(line)
            if not (is_logged and access.action is Action.READ and CALL not in access.path)
            and not (number < len(feeding) and _feeds_itself(access, stores[0]))
        ]
        if len(line) == 2 and _is_local_store(line[1]) and CALL not in line[0].path:
            aliases[line[1].path[0]] = line[0]
    for access in list(kept):
        source = None if access.is_global else aliases.get(access.path[0])
        if source and source.action is Action.READ and len(access.path) > 1:
            path = source.path + access.path[1:]
            kept.append(replace(access, is_global=source.is_global, path=path, store=None))
    return kept


def _feeds_itself(access: Access, store: Access) -> bool:
    """Whether a read only feeds a write to the same place, as in `peak = max(peak, size)`."""
    target = store.path[:-1] if store.path[-1].startswith("[") else store.path
    return access.action is Action.READ and access.path[: len(target)] == target


@lru_cache(maxsize=4096)
def may_edit_in_place(code: types.CodeType) -> bool:
    """Whether the code may change anything but `self` and the containers that it made."""
    accesses = accesses_in(code)
    made = {each.path[0] for each in accesses if each.action is Action.INITIALISE}
    made -= {each.path[0] for each in accesses if _is_local_store(each)}
    for access in accesses:
        root, *steps = access.path
        callee = _callee(access) or ""
        is_own = root in made or (root == "self" and access.store is not None)
        if access.action is Action.ASSIGN:
            edits = len(steps) > is_own
        elif access.action is Action.DISCARD:
            edits = callee not in _HARMLESS and not (is_own and len(steps) == 2)
        elif access.action is Action.READ:
            editors = _APPENDING | _OVERWRITING | _TAKING | _EDITING_FUNCTIONS
            edits = _is_in_place(callee) or callee in editors
        else:
            edits = access.action is not Action.INITIALISE
        if edits:
            return True
    return any(
        type(names) is tuple and not {"out", "dst", "inplace"}.isdisjoint(map(str, names))
        for names in code.co_consts  # of keyword arguments
    )
