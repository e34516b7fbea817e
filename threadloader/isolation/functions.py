"""The states of functions, and of what is made from functions."""

import functools
import gc
import types
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..patching.diverting import rebind_in_function
from . import kinds
from .kinds import MISSING
from .libraries import is_exempt
from .states import Budget, Immutable, Part, Rebuilt, State


class Cell(State):
    __slots__ = ("value",)

    def __init__(self, cell: types.CellType, budget: Budget) -> None:
        self.original, self.value = cell, MISSING
        with suppress(ValueError):  # an empty one
            self.value = cell.cell_contents

    def parts(self) -> Iterable[Part]:
        return [("", None, self.value)]

    def build(self, copier: Any) -> Any:
        clone = types.CellType()
        if self.value is not MISSING:
            copier.later(
                lambda *_: setattr(clone, "cell_contents", copier.shell(self.value)), clone
            )
        return clone


class Function(State):
    __slots__ = ("_defaults", "_keyword_defaults", "_attributes")

    def __init__(self, function: types.FunctionType) -> None:
        rebind_in_function(function)
        self.original, self._defaults = function, function.__defaults__ or ()
        self._keyword_defaults = dict(function.__kwdefaults__ or {})
        self._attributes = dict(vars(function))

    def parts(self) -> Iterable[Part]:
        function = self.original
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            yield " (its variable {})", name, cell
        for value in (*self._defaults, *self._keyword_defaults.values()):
            yield " (a default argument)", None, value
        for name, value in self._attributes.items():
            yield ".{}", name, value

    def build(self, copier: Any) -> Any:
        function = self.original
        code, names = copier.code_and_globals(function)
        cells = tuple(map(copier.shell, function.__closure__ or ()))
        clone = types.FunctionType(code, names, function.__name__, None, cells)
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(clone, name, getattr(function, name))
        copier.later(self._fill, clone)
        return clone

    def _fill(self, clone: Any, copier: Any) -> None:
        shell = copier.shell
        clone.__defaults__ = tuple(map(shell, self._defaults)) or None
        clone.__kwdefaults__ = {k: shell(v) for k, v in self._keyword_defaults.items()} or None
        vars(clone).update({name: shell(value) for name, value in self._attributes.items()})


def is_librarys(function: Any) -> bool:
    """Whether it is part of an exempt library, and not something that one has made for its user."""
    inner = (
        getattr(function, "__wrapped__", function) if type(function) is kinds.CACHE else function
    )
    if type(inner) is not types.FunctionType or not is_exempt(inner.__globals__.get("__name__")):
        return False
    if not inner.__closure__:
        return True
    return is_exempt(function.__module__) and "<locals>" not in function.__qualname__


def function_state(function: types.FunctionType, budget: Budget) -> State | None:
    return None if is_librarys(function) else Function(function)


def method_state(method: types.MethodType, budget: Budget) -> State:
    return Immutable(method, types.MethodType, method.__func__, method.__self__)


class Partial(Rebuilt):
    """It is made around a placeholder, since its arguments may lead back to it."""

    __slots__ = ()

    def build(self, copier: Any) -> Any:
        twin = functools.partial.__new__(type(self.original), object)

        def fill(*_: Any) -> None:  # it keeps the dicts themselves, which may be filled later
            kind: Any = functools.partial
            kind.__setstate__(twin, tuple(map(copier.shell, self._parts)))

        copier.later(fill, twin)
        return twin


def partial_state(partial: functools.partial[Any], budget: Budget) -> State:
    return Partial(partial, object, partial.func, partial.args, partial.keywords, vars(partial))


def property_state(member: property, budget: Budget) -> State:
    def make(*accessors: Any) -> property:
        twin = property.__new__(type(member))
        property.__init__(twin, *accessors)
        kinds.instance_dict(twin).update(kinds.instance_dict(member))
        return twin

    return Immutable(member, make, member.fget, member.fset, member.fdel)


class Cache(State):
    """A `functools.cache` or `lru_cache`. A copy takes over an entry when it is first asked for."""

    __slots__ = ("_entries",)

    def __init__(self, cache: Any) -> None:
        self.original, self._entries = cache, _entries_of(cache)

    def parts(self) -> Iterable[Part]:
        return [("", None, self.original.__wrapped__), (" (its results)", None, self._entries)]

    def build(self, copier: Any) -> Any:
        original, inherited = self.original, list[dict[Any, Any]]()
        function, typed = copier.shell(original.__wrapped__), original.cache_parameters()["typed"]

        def load(*args: Any, **kwargs: Any) -> Any:
            if not inherited:
                inherited.append({copier[key]: value for key, value in self._entries.items()})
            found = (
                inherited[0].pop(_key(typed, args, kwargs), MISSING) if inherited[0] else MISSING
            )
            return function(*args, **kwargs) if found is MISSING else copier[found]

        def clear() -> None:
            inherited[:] = [{}]
            kinds.CACHE.cache_clear(clone)

        clone: Any = functools.lru_cache(**original.cache_parameters())(
            load if self._entries else function
        )
        vars(clone).update(vars(original), __wrapped__=function, cache_clear=clear)
        return clone


def cache_state(cache: Any, budget: Budget) -> State | None:
    return None if is_librarys(cache) else Cache(cache)


def _entries_of(cache: Any) -> dict[Any, Any]:
    """A cache's results by key. functools offers no way to read them."""
    if not cache.cache_info().currsize:
        return {}
    parts = gc.get_referents(cache)
    table = [each for each in parts if type(each) is dict and each is not vars(cache)][-1].copy()
    if cache.cache_parameters()["maxsize"] is None:
        return table
    keys, rest = set(map(id, table)), iter(parts)  # each key comes just before its result
    return {part: next(rest) for part in rest if id(part) in keys}


def _key(typed: bool, args: Any, kwargs: Any) -> Any:
    probe = functools.lru_cache(None, typed)(lambda *args, **kwargs: None)
    probe(*args, **kwargs)
    return next(iter(_entries_of(probe)))
