"""Gives a worker its own value of a global, a module attribute or a class attribute.

A worker runs clones of the functions that name a private global. In a clone the name has the
worker's suffix, as in `TOKENIZER@3`, and the worker's value is stored under that name in the same
module. A private class attribute is replaced by a descriptor for as long as workers need it.
"""

import threading
import types
from operator import getitem
from typing import Any

from .current import current
from .patching import set_module_property

_UNSET: Any = object()
_lock = threading.RLock()


class _ClassAttribute:
    """Gives the worker's value on a worker, and the original anywhere else."""

    def __init__(self, name: str, original: Any) -> None:
        self.name, self.original = name, original
        self.workers = 0

    def __get__(self, instance: Any, owner: type) -> Any:
        value, overrides = self.original, current.overrides
        if overrides and self in overrides:
            value, assigned_name = overrides[self]
            if assigned_name:
                value = getattr(owner, assigned_name, value)
        if value is _UNSET:
            raise AttributeError(f"{owner.__name__!r} has no attribute {self.name!r}")
        bind = getattr(type(value), "__get__", None)
        return bind(value, instance, owner) if bind else value

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((None if self.original is _UNSET else self.original,), 0)


class _ClassProperty(_ClassAttribute):
    def __set__(self, instance: Any, value: Any) -> None:
        own = (current.overrides or {}).get(self)
        (own[0] if own else self.original).__set__(instance, value)


def class_member(kind: type, name: str) -> Any:
    """`vars(kind)[name]`, as it would be if no workers were running."""
    member = vars(kind).get(name)
    if issubclass(type(member), _ClassAttribute):
        return None if member.original is _UNSET else member.original  # type: ignore[union-attr]
    return member


class Overrides:
    """One worker's private variables. `values` becomes its `current.overrides`."""

    def __init__(self, suffix: str) -> None:
        self.values: dict[Any, Any] = {}
        self._suffix = suffix
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._attributes: list[tuple[type, _ClassAttribute]] = []

    def set_global(
        self, names: dict[str, Any], name: str, value: Any = _UNSET, *, module: Any
    ) -> None:
        own_name = name + self._suffix
        self._globals.append((names, own_name))
        if value is not _UNSET:
            names[own_name] = value
        if module is not None and vars(module) is names:
            self.values[id(names), name] = own_name
            _redirect_module_attribute(module, name)

    def set_class_attribute(
        self, kind: type, name: str, value: Any = _UNSET, *, is_assigned: bool
    ) -> None:
        with _lock:
            descriptor = vars(kind).get(name, _UNSET)
            if not issubclass(type(descriptor), _ClassAttribute):
                make = _ClassProperty if type(descriptor) is property else _ClassAttribute
                descriptor = make(name, descriptor)
                type.__setattr__(kind, name, descriptor)
            descriptor.workers += 1
        self._attributes.append((kind, descriptor))
        self.values[descriptor] = value, name + self._suffix if is_assigned else None

    def current_values(self) -> dict[str, Any]:
        """What the worker's variables hold by now, by name."""
        found = {name.removesuffix(self._suffix): names.get(name) for names, name in self._globals}
        for kind, descriptor in self._attributes:
            own = getattr(kind, descriptor.name + self._suffix, self.values[descriptor][0])
            found[f"{kind.__name__}.{descriptor.name}"] = own
        return found

    def remove(self) -> None:
        while self._globals:
            names, name = self._globals.pop()
            names.pop(name, None)
        while self._attributes:
            self._restore(*self._attributes.pop())
        self.values.clear()

    def _restore(self, kind: type, descriptor: _ClassAttribute) -> None:
        family = [kind]
        for each in family:  # `type(self).name = ...` assigns on a subclass
            family += type.__subclasses__(each)
            if descriptor.name + self._suffix in vars(each):
                type.__delattr__(each, descriptor.name + self._suffix)
        with _lock:
            descriptor.workers -= 1
            if descriptor.workers or vars(kind).get(descriptor.name) is not descriptor:
                return
            if descriptor.original is _UNSET:
                type.__delattr__(kind, descriptor.name)
            else:
                type.__setattr__(kind, descriptor.name, descriptor.original)


def _redirect_module_attribute(module: types.ModuleType, name: str) -> None:
    names = vars(module)

    def key() -> str:
        return (current.overrides or {}).get((id(names), name), name)

    def get() -> Any:
        try:
            return names[key()]
        except KeyError:
            raise AttributeError(name) from None

    set_module_property(module, name, get, lambda value: names.__setitem__(key(), value))
