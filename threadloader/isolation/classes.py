"""Gives each worker its own methods and attributes of a class, which itself stays shared.

For as long as workers use the class, each method and each attribute that can change has a stand-in.
That leads to the worker's version on a worker, and to the original anywhere else.
"""

import enum
import inspect
import operator
import types
from functools import lru_cache
from typing import Any

from ..interrupts import SafeLock
from ..patching.diverting import diverted
from . import kinds
from .current import current
from .kinds import MISSING

_METHODS = (types.FunctionType, classmethod, staticmethod, property, kinds.CACHE)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_lock = SafeLock()
_installed: dict[int, "_Member"] = {}  # by the id of the stand-in


class _Member:
    """An entry of a class's dict. It is a descriptor, and so can be its own stand-in."""

    def __init__(self, home: type, name: str, original: Any) -> None:
        self.home, self.name, self.original, self.users = home, name, original, 0
        self.stand_in: Any = self

    def value(self) -> Any:
        program = current.program
        return self.original if program is None else program.member(self.home, self.name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        value = self.value()
        if value is MISSING:  # only another worker has it
            return getattr(super(self.home, owner if instance is None else instance), self.name)
        return value.__get__(instance, owner) if hasattr(type(value), "__get__") else value

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ((None if self.original is MISSING else self.original,), 0)


class _DataDescriptor(_Member):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is not None and is_data(self.value()):  # it has only __set__
            own = kinds.instance_dict(instance).get(self.name, MISSING)
            if own is not MISSING:
                return own
        return super().__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        self.value().__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self.value().__delete__(instance)


class _OfEnumMembers(_Member):
    """An attribute of an Enum's members. They are compared with `is`, and so are not copied."""

    def __get__(self, member: Any, owner: Any = None) -> Any:
        if member is None or self.name not in vars(member):
            raise AttributeError(self.name)
        value = vars(member)[self.name]
        return value if current.program is None else current.program[value]

    def __set__(self, member: Any, value: Any) -> None:
        vars(member)[self.name] = value


def _like_the_original(member: _Member) -> Any:
    """A real function or property, which torch.compile and others take for what it stands for."""

    def part(name: str | None) -> Any:
        function = getattr(original, name) if name else original
        if type(function) is not types.FunctionType:
            return function

        def choose() -> Any:
            program = current.program
            if program is None:
                return None
            own = program.member(home, key)
            return getattr(own, name) if name else own

        return diverted(function, choose)

    home, key, original = member.home, member.name, member.original
    if type(original) is property:
        return property(part("fget"), part("fset"), part("fdel"), original.__doc__)
    function = original.__func__ if type(original) in (classmethod, staticmethod) else original
    # A frame in between would hide a generator, and __init__'s callers from save_hyperparameters.
    if type(function) is not types.FunctionType or member.name == "__init__":
        return member
    if function.__code__.co_flags & _SUSPENDS:
        return member
    return part(None) if function is original else type(original)(part("__func__"))


@lru_cache(maxsize=4096)
def _member_for(home: type, name: str, identity: int, of_enum: bool) -> _Member:
    """The same one in every epoch, or torch.compile would compile again."""
    original = vars(home).get(name, MISSING)
    make = _DataDescriptor if hasattr(type(original), "__set__") else _Member
    return (_OfEnumMembers if of_enum else make)(home, name, original)


kinds.class_caches.append(_member_for)


def _is_special(name: Any, member: Any) -> bool:
    is_reserved = not isinstance(name, str) or name.startswith("__") and name.endswith("__")
    return is_reserved and not (hasattr(type(member), "__get__") and name != "__dict__")


def _built_in(kind: type) -> Any:
    """The metaclass that assigns a class's attributes without running any Python."""
    return next(filter(kinds.is_compiled, type(kind).__mro__))


def members_of(kind: type) -> dict[str, Any]:
    """A class's own methods and attributes, as they would be if no worker were running."""
    found = {}
    reserves = issubclass(kind, enum.Enum) or _built_in(kind) is not type  # ctypes has _fields_
    for name, member in list(vars(kind).items()):
        member = _installed[id(member)].original if id(member) in _installed else member
        is_reserved = reserves and name[:1] == name[-1:] == "_" != name[1:2]
        if not (member is MISSING or is_reserved or _is_special(name, member)):
            found[name] = member
    return found


def enum_attributes(kind: type) -> list[tuple[str, Any]]:
    """The attributes of an Enum's members that can change, their values included."""
    members = kind.__members__.values() if issubclass(kind, enum.Enum) else ()
    pairs = (pair for member in members for pair in kinds.instance_dict(member).items())
    return [(name, x) for name, x in pairs if not (name[:2] == "__" or kinds.is_flat([x]))]


def is_data(member: Any) -> bool:
    return not hasattr(type(member), "__get__")


def needs_stand_in(member: Any) -> bool:
    """False for constants, which are read through hooks, and for the likes of slots."""
    kind = type(member)
    if kinds.is_flat([member]) or issubclass(kind, enum.Enum) or kind.__name__ == "_abc_data":
        return False
    return kind in _METHODS or is_data(member) or not kinds.is_compiled(kind)


class StandIns:
    """Those that one worker needs."""

    def __init__(self) -> None:
        self._members: dict[int, _Member] = {}

    def add(self, kind: type, name: str, is_assigned: bool = False, of_enum: bool = False) -> None:
        """With `is_assigned`, the worker's value may be of any kind."""
        with _lock:
            found = vars(kind).get(name, MISSING)
            make = _member_for if type(found) in _METHODS else _member_for.__wrapped__
            member = _installed.get(id(found)) or make(kind, name, id(found), of_enum)
            if member.stand_in is member and not (member.users or is_assigned):
                member.stand_in = _like_the_original(member)
            if is_assigned:
                _installed.pop(id(member.stand_in), None)
                member.stand_in = member
            _installed[id(member.stand_in)], assign = member, _built_in(kind).__setattr__
            if vars(kind).get(name, MISSING) is not found:  # the loop has just assigned it
                return self.add(kind, name, is_assigned, of_enum)
            if found is not member.stand_in:
                assign(kind, name, member.stand_in)
            if id(member) not in self._members:
                self._members[id(member)] = member
                member.users += 1

    def remove_all(self) -> None:
        with _lock:
            while self._members:
                _, member = self._members.popitem()
                member.users -= 1
                if member.users:
                    continue
                home, name = member.home, member.name
                if vars(home).get(name) is member.stand_in and member.original is MISSING:
                    _built_in(home).__delattr__(home, name)
                elif vars(home).get(name) is member.stand_in:
                    _built_in(home).__setattr__(home, name, member.original)
                _installed.pop(id(member.stand_in), None)
