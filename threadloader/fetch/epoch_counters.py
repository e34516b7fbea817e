"""Finds and restores the numbers with which a stream counts its own epochs.

Such a stream, as webdataset's `detshuffle`, has another order in each pass over the same object. A
resumed run has a new object, whose replay would be that of the first epoch.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..isolation.kinds import instance_dict

_MOST_PARTS = 64  # a longer list is data, and not a pipeline's stages
_MOST_OBJECTS = 4096
_TELLING_NAMES = ("epoch", "seed")
_PLAIN = (str, bytes, float, bool, type(None), type, ModuleType, FunctionType)

Counted = dict[str, list[int]]  # by path, a counter's value before the first pass and now


class Baseline(NamedTuple):
    """A stream's integers before its first pass, and how many passes it has had since."""

    integers: dict[str, int]
    passes: int = 0

    @classmethod
    def of(cls, stream: Any) -> "Baseline":
        return cls({path: holder[name] for path, holder, name in _integers(stream)})

    def counters_in(self, stream: Any, more_passes: int = 0) -> Counted:
        """Returns the integers that have grown by one a pass, or that their name gives away.

        Others may say what is open or loaded, which is not true of a new object.
        """
        found = {}
        for path, holder, name in _integers(stream):
            first, now = self.integers.get(path), holder[name]
            if first is not None and now != first:
                is_named = any(each in str(name).lower() for each in _TELLING_NAMES)
                if is_named or now - first == self.passes + more_passes:
                    found[path] = [first, now]
        return found


def restore_counters(stream: Any, counted: Counted) -> None:
    """Sets the counters, except those that the program has set itself."""
    for path, holder, name in _integers(stream) if counted else ():
        if path in counted and holder[name] == counted[path][0]:
            holder[name] = counted[path][1]


def _integers(stream: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields the path, the dict or list and the key of each int near the top of a stream."""
    pending, seen = deque([("", stream)]), {id(stream)}
    for path, value in islice(_popped(pending), _MOST_OBJECTS):
        is_container = type(value) in (list, tuple, dict)
        if is_container and len(value) > _MOST_PARTS:
            continue
        holder: Any = value if is_container else instance_dict(value)
        for name in range(len(holder)) if type(holder) in (list, tuple) else list(holder):
            part = holder[name]
            if type(part) is int:
                if type(holder) is not tuple:
                    yield f"{path}.{name}", holder, name
            elif not issubclass(type(part), _PLAIN) and id(part) not in seen:
                seen.add(id(part))
                pending.append((f"{path}.{name}", part))


def _popped(pending: deque[Any]) -> Iterator[Any]:
    while pending:
        yield pending.popleft()
