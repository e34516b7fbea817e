"""A quick copy of a record that is only dicts, lists, numbers and strings, as one from JSON is.

A part that nothing else refers to has no identity to keep, and so needs no state of its own.
"""

import marshal
from collections.abc import Callable
from sys import getrefcount
from typing import Any

from .states import Budget, State, container_state

_LEAVES = frozenset({type(None), bool, int, float, str, bytes})
_MOST_ITEMS, _MOST_PARTS, _MOST_DEPTH = 1024, 512, 16
_HOLDERS = 3  # of a part: its parent, a copy or list of ours, and getrefcount's argument


class _NotATree(Exception):
    pass


def _copy(node: Any, parts: list[Any], depth: int = 0) -> Any:
    """Copies a dict or a list, and adds the copies of those inside it to `parts`."""
    is_dict = type(node) is dict
    if len(node) > _MOST_ITEMS or len(parts) > _MOST_PARTS or depth > _MOST_DEPTH:
        raise _NotATree
    twin = node.copy()
    if is_dict and not _LEAVES.issuperset(map(type, twin)):
        raise _NotATree
    if not _LEAVES.issuperset(map(type, twin.values() if is_dict else twin)):
        for key in twin if is_dict else range(len(twin)):
            kind = type(twin[key])
            if kind not in _LEAVES:
                if kind is not list and kind is not dict or getrefcount(twin[key]) > _HOLDERS:
                    raise _NotATree
                twin[key] = _copy(twin[key], parts, depth + 1)
                parts.append(twin[key])
    return twin


class Tree(State):
    """A dict or a list that is read from the running program."""

    __slots__ = ("_budget", "_parts", "_otherwise")

    def __init__(self, original: Any, budget: Budget) -> None:
        self.original, self._budget = original, budget
        self._parts: list[Any] = []
        self._otherwise: State | None = None

    def build(self, copier: Any) -> Any:
        try:
            clone = _copy(self.original, self._parts)
        except _NotATree:
            self._parts, self._otherwise = [], container_state(self.original, self._budget)
            assert self._otherwise is not None
            return self._otherwise.build(copier)
        copier.add_weight(len(self._parts) << 12)
        return clone

    def describes(self, value: Any, version_of: Callable[[Any], Any]) -> bool:
        if self._otherwise:
            return self._otherwise.describes(value, version_of)
        try:  # == would take 1 for 1.0
            return marshal.dumps(value, 2) == marshal.dumps(self.original, 2)
        except ValueError:
            return False

    def is_in_use(self) -> bool:
        return max(map(getrefcount, self._parts), default=0) > _HOLDERS
