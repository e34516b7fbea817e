"""Inspects objects without running their code."""

import collections
import datetime
import functools
import struct
import sys
import types
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# Immutable, and without parts that are not.
ATOMS = frozenset(
    {
        *(type(None), bool, int, float, complex, str, bytes, range, slice, object),
        *(datetime.date, datetime.datetime, datetime.timedelta, type(Path())),
        *set(np.sctypeDict.values()) - {np.void, np.object_},
    }
)
CACHE: Any = functools._lru_cache_wrapper
MISSING: Any = object()

# Built-in types whose whole state we can read and write, and so that of their subclasses.
_BASES = (
    *(collections.OrderedDict, collections.defaultdict, collections.deque),
    *(dict, list, set, tuple, object),
)
_POINTER = struct.calcsize("P")
_HEAP_TYPE = 1 << 9
_COMPILED_METHODS = ("instancemethod", "cython_function_or_method", "nb_method")

class_caches: list[Any] = []  # they keep classes alive, with all that their methods refer to


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function of a class, within a bound, since programs make classes on the fly."""
    class_caches.append(cached := functools.lru_cache(maxsize=1024)(function))
    return cached


def is_instance(value: Any, module: str, name: str) -> bool:
    """isinstance() for a library that may not be imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def is_frame(value: Any) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")


def is_exported(kind: type) -> bool:
    """Whether its module has it under its name, and so keeps it alive."""
    return instance_dict(sys.modules.get(kind.__module__)).get(kind.__name__) is kind


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@per_class
def slots_of(kind: type) -> tuple[Any, ...]:
    return tuple(
        member
        for each in kind.__mro__
        if "__slots__" in vars(each)
        for member in vars(each).values()
        if isinstance(member, types.MemberDescriptorType)
    )


def instance_dict(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    yield from list(instance_dict(value).items())
    for slot in slots_of(type(value)):
        try:
            yield slot.__name__, slot.__get__(value)
        except AttributeError:  # not set
            continue


@per_class
def copyable_base(kind: type) -> type | None:
    """The built-in type whose items, with the attributes, are all of an object's state.

    None if it has more, which is then in C.
    """
    base = next(each for each in _BASES if issubclass(kind, each))
    extras = sum(
        getattr(kind, name) > 0 and not getattr(base, name) > 0
        for name in ("__dictoffset__", "__weakrefoffset__")
    )
    room = base.__basicsize__ + _POINTER * (len(slots_of(kind)) + extras + (base is tuple))
    return base if kind.__basicsize__ <= room and kind.__itemsize__ == base.__itemsize__ else None


@per_class
def is_compiled(kind: type) -> bool:
    """Whether the class itself, apart from its bases, is written in C, C++, Cython or Rust."""
    return not kind.__flags__ & _HEAP_TYPE or any(
        type(member).__name__ in _COMPILED_METHODS
        or (type(member) is types.BuiltinFunctionType and member.__self__ is kind)
        or (
            type(member) in (types.MethodDescriptorType, types.WrapperDescriptorType)
            and member.__objclass__ is kind
        )
        for member in list(vars(kind).values())
    )


def blank(kind: type) -> Any:
    """A new object for which no code of its class has run."""
    built_in: Any = next(each for each in kind.__mro__ if is_compiled(each))
    return built_in.__new__(kind)


def is_flat(items: Any) -> bool:
    """Whether the items are all numbers and strings, or tuples of those. It reads them twice."""
    found = set(map(type, items))
    if tuple in found:
        tuples = items if len(found) == 1 else (each for each in items if type(each) is tuple)
        found = found - {tuple} | set(map(type, chain.from_iterable(tuples)))
    return found <= ATOMS
