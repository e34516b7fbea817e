"""Warns when data that all workers share changes during an epoch."""

import itertools
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from time import monotonic, thread_time
from typing import Any

from . import kinds
from .checksums import full_checksum, pieces_of, spot_checksum
from .diagnostics import IsolationWarning
from .paths import ObjectPath, format_path
from .plan import CopyPlan
from .unseen import UnseenCode
from .variables import Variables

_MOST_SPOT_CHECKED = 64
_MOST_DEPTH, _DEPTH_IN_ALL = 48, 256  # objects that a spot check looks at in each item
_MOST_ADDED_LATER = 8  # each is kept alive, even if its cache drops it
_FULL_CHECK_SECONDS = 0.2  # larger data is covered in part
_FREE_SECONDS, _SHARE_OF_TIME = 1.0, 0.02  # what full checks of the same data may take in all
_PRIME = 1_000_003  # a stride that spreads the covered pieces over the data

# By the id of the data: when it was first checked in full, and the seconds spent on that since.
_spending: dict[int, list[float]] = {}


class MutationDetector:
    """Compares checksums of the shared data with those from the start of the epoch.

    Spot checks always run, and catch edits to most samples. If the workers' code may edit in place,
    full checks catch edits to a few.
    """

    def __init__(self) -> None:
        self._bulk: list[tuple[ObjectPath, Any]] = []
        self._containers: list[tuple[ObjectPath, Any]] = []
        self._checks_in_full = False
        self.unseen: UnseenCode | None = None
        self._spots: list[tuple[ObjectPath, Any, Any]] = []
        self._added: dict[int, tuple[ObjectPath, Any, Any]] = {}
        self._sums: list[tuple[int, int, int | None]] = []  # of data, piece and checksum
        self._full_seconds = self._last_full = 0.0
        self._depth, self._has_warned = _MOST_DEPTH, False

    def cover(self, plan: CopyPlan, variables: Variables) -> None:
        """Chooses the data to check: whatever the plan leaves shared."""
        self._bulk, self.unseen = plan.bulk, UnseenCode(variables)
        self._depth = min(_MOST_DEPTH, _DEPTH_IN_ALL // (len(self._bulk[:_MOST_SPOT_CHECKED]) or 1))
        self._containers = list(variables.policy.containers.values())
        self._checks_in_full = variables.policy.edits_in_place or _has_in_place_option(plan)

    def add(self, path: ObjectPath, value: Any) -> None:
        """Starts checking shared data that a worker has come upon during the epoch."""
        if len(self._added) < _MOST_ADDED_LATER and id(value) not in self._added:
            self._added[id(value)] = path, value, spot_checksum(value, self._depth)

    def start(self) -> None:
        """Takes the checksums to compare with. Call it before an epoch's first sample."""
        watched = self._bulk[:_MOST_SPOT_CHECKED]
        self._spots = [(path, value, spot_checksum(value, self._depth)) for path, value in watched]
        self._sums, self._has_warned = [], False
        if self._bulk and self._checks_in_full and self._can_afford():
            self._take_full_checksums()

    def check(self, is_last: bool) -> None:
        """Warns if the data has changed. Call it before a batch now and then, and at the end."""
        if self._has_warned:
            return
        spots = [*self._spots, *self._added.copy().values()]
        changed = next(
            (path for path, data, old in spots if spot_checksum(data, self._depth) != old), None
        )
        is_due = (
            self._full_seconds < 0.01 or monotonic() - self._last_full > 20 * self._full_seconds
        )
        if changed is None and self._sums and (is_last or is_due):
            changed = self._compare_full_checksums()
        messages = list(self._filled_containers())
        messages += (
            f"Workers change the global {name}, and all share it, so they can get wrong data. "
            "They reach it by a computed name, or in a module that one of them imported. Import "
            "that at the top of the file and name things directly, or keep it on the dataset."
            for name in (self.unseen.changed() if self.unseen else ())
        )
        if changed is not None:
            messages.append(
                f"{format_path(changed)} changed during the epoch. It is not copied, so all "
                "workers and the training loop share it and see each other's edits. Copy a sample "
                "before editing it in place (.copy() or .clone()), make big scratch arrays on "
                'first use, or pass isolation="deep". A cache that is only ever filled is harmless.'
            )
        self._has_warned = bool(messages)
        for message in messages:
            warnings.warn(message, IsolationWarning, stacklevel=2)

    @property
    def has_full_checksums(self) -> bool:
        return bool(self._sums)

    def _filled_containers(self) -> Iterator[str]:
        for path, container in self._containers:
            items = container.values() if isinstance(container, dict) else container
            held = list(itertools.islice(items, 8)) if isinstance(container, dict | list) else []
            for item in held:
                is_stateful = callable(item) and kinds.copyable_base(type(item))
                if description := kinds.describe_handle(item) or (is_stateful and "an object"):
                    yield (
                        f"A worker has put {description} into {format_path(path)}, which all "
                        "workers share, so they can get wrong data. Keep it on the dataset instead."
                    )
                    break

    def _account(self) -> list[float]:
        if len(_spending) > 1024:
            _spending.clear()
        return _spending.setdefault(id(self._bulk[0][1]), [monotonic(), 0.0])

    def _can_afford(self) -> bool:
        since, spent = self._account()
        return spent < _FREE_SECONDS + _SHARE_OF_TIME * (monotonic() - since)

    def _take_full_checksums(self) -> None:
        start = thread_time()
        pieces = [pieces_of(value) for _, value in self._bulk]
        ends = list(itertools.accumulate(count for count, _ in pieces))
        for step in range(ends[-1]):
            place = step * _PRIME % ends[-1]
            number = bisect_right(ends, place)
            count, get = pieces[number]
            piece = place - ends[number] + count
            self._sums.append((number, piece, full_checksum(get(piece))))
            if thread_time() - start > _FULL_CHECK_SECONDS:
                break
        self._charge(start)

    def _compare_full_checksums(self) -> ObjectPath | None:
        start, pieces = thread_time(), {}
        for number, piece, before in self._sums:
            path, value = self._bulk[number]
            if number not in pieces:
                pieces[number] = pieces_of(value)
            count, get = pieces[number]
            if piece >= count or full_checksum(get(piece)) != before:
                return path
        self._charge(start)
        return None

    def _charge(self, start: float) -> None:
        self._full_seconds, self._last_full = thread_time() - start, monotonic()
        self._account()[1] += self._full_seconds


def _has_in_place_option(plan: CopyPlan) -> bool:
    """Whether a transform is set to work in place, as `RandomErasing(inplace=True)` is."""
    objects = (value for value, _ in plan.copied.values() if callable(value))
    return any(kinds.instance_dict(value).get("inplace") is True for value in objects)
