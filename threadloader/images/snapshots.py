"""Tells whether transforms are still as they were when their plan was made."""

from operator import attrgetter
from typing import Any

import numpy as np
import torch

from .plan import Plan
from .recognise import BEHAVIOUR, may_be_known

_WATCHED_PRIVATE = ("_fill", "_forward_hooks", "_forward_pre_hooks", "_modules", "_policies")
_MENU = "_AUGMENTATION_SPACE"  # v2's table of operations, which belongs to the class


class StepSnapshot:
    """Equals a step that has the class, the methods and the settings that this one had.

    It refers to no object of the user's, so every worker and epoch can use it.
    """

    __slots__ = ("_kind", "_get_methods", "_methods", "_settings", "_menu")

    def __init__(self, step: Any) -> None:
        self._kind, self._settings = type(step), None
        if may_be_known(kind := self._kind):
            self._get_methods = attrgetter(*(name for name in BEHAVIOUR if hasattr(kind, name)))
            self._methods, self._settings = self._get_methods(kind), _snapshot(vars(step))
            self._menu = _menu_of(step) if hasattr(kind, _MENU) else None

    def __eq__(self, step: Any) -> bool:
        if type(step) is not self._kind or self._settings is None:
            return type(step) is self._kind
        is_same = self._settings == step.__dict__ and self._methods == self._get_methods(self._kind)
        return is_same and (self._menu is None or self._menu == _menu_of(step))


def _menu_of(step: Any) -> list[Any]:
    """By the code of its functions, of which each worker has copies."""
    rows = getattr(step, _MENU).items()
    return [(name, [getattr(each, "__code__", each) for each in row]) for name, row in rows]


class _ArraySnapshot:
    def __init__(self, values: Any) -> None:
        self._kind, self._contents = type(values), (values.dtype, values.tolist())

    def __eq__(self, other: Any) -> bool:
        return type(other) is self._kind and (other.dtype, other.tolist()) == self._contents


def _snapshot(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return _ArraySnapshot(value)
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_snapshot, value))
    return StepSnapshot(value) if callable(value) and not isinstance(value, type) else value


class Watch:
    """A quicker test for one batch: that the very same objects still hold the very same values."""

    __slots__ = ("plan", "_holders", "_copies", "_arrays", "_values")

    def __init__(self, steps: list[Any], at: int, plan: Plan) -> None:
        self.plan = plan
        self._holders: list[Any] = [steps]
        self._arrays: list[Any] = []
        self._add(tuple(steps[at : at + plan.count + 1]))
        self._copies = [each.copy() for each in self._holders]
        self._values = [each.tolist() for each in self._arrays]

    def is_unchanged(self) -> bool:
        try:
            return self._holders == self._copies and (
                not self._arrays or self._values == [each.tolist() for each in self._arrays]
            )
        except (ValueError, RuntimeError):  # an array has taken the place of a number
            return False

    def _add(self, value: Any) -> None:
        parts: Any = ()
        if isinstance(value, torch.Tensor | np.ndarray):
            self._arrays.append(value)
        elif isinstance(value, list | tuple | dict):
            self._holders += [value] * (not isinstance(value, tuple))
            parts = value.values() if isinstance(value, dict) else value
        elif may_be_known(type(value)):
            self._holders.append(names := vars(value))
            parts = [x for name, x in names.items() if name[0] != "_" or name in _WATCHED_PRIVATE]
            parts.append(getattr(value, _MENU) if hasattr(type(value), _MENU) else None)
        for each in parts:
            self._add(each)
