"""An epoch's batches of indices, numbered, and how to resume in the middle of them."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler

from ..isolation import generators
from ..isolation.streams import Streams, derive_seed
from ..patching import When, activate
from ..settings import Settings
from .group import collectives, group_size
from .position import Position, checksum
from .remainder import ANOTHER_ORDER, Remainder
from .sampler import SamplerState
from .stateful import fingerprint

_END: Any = object()


def draw_base_seed(generator: torch.Generator | None) -> int:
    """Draws a seed as torch's loader does for its workers."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


class Delivered(NamedTuple):
    """What became of the indices of a batch that the loop has got."""

    indices: Any
    skipped: list[int]  # the offsets of those that `on_error="skip"` left out
    dropped: list[Any]  # the indices of each batch since of which nothing was left


class Order:
    """Takes indices from the sampler, and keeps `position` at the last batch delivered."""

    def __init__(self, settings: Settings, position: Position, rank: int) -> None:
        self.position, self._settings, self._sampler = position, settings, settings.index_sampler
        self.resumed_midway = False
        self.recent: deque[Delivered] = deque(maxlen=2)  # a framework may be reading one ahead
        self.thread = threading.get_ident()  # that took the latest batch
        self.group_size = group_size()
        self.was_joint = False  # the loop has made a collective call between two batches
        self._collectives: int | None = None
        rank = 0 if position.source else rank  # all ranks go through that one order
        self._streams: Streams | None = None  # with `seed=`, the sampler draws from these
        if settings.seed is not None:
            activate(When.DRAWS)
            self._streams = Streams(derive_seed(settings.seed, position.epoch, rank, "order"))
        self._state = SamplerState(self._sampler, settings.generator)
        self._indices: Iterator[Any] = iter(())
        self._peeked: deque[Any] = deque()
        self._count = 0  # batches taken from the sampler
        self._total: int | None = None
        self._ahead: dict[int, tuple[Any, Any]] = {}  # indices and sampler state, by number
        self._last = _END
        self._start_states: dict[str, Any] | None = None

    def drawing(self) -> AbstractContextManager[None]:
        """The context for anything that may make the sampler draw random numbers."""
        return self._streams.active() if self._streams else nullcontext()

    def record_start(self) -> None:
        """Saves what the order will be drawn from. Call it just before iter(sampler)."""
        position = self.position
        if not self._streams:
            position.global_random = self._start_states = generators.global_states()
        position.generators = [generators.state_of(each) for each in self._state.generators]
        position.sampler_epoch = self._state.epoch
        position.sampler_state = position.first_sampler_state = self._state.snapshot()

    def start(self, indices: Iterator[Any], batches_to_skip: int) -> None:
        """Starts a new epoch from the sampler's iterator."""
        settings, self._indices = self._settings, indices
        self.position.base_seed_drawn_late = settings.seeded or not settings.threaded
        if settings.iterable and not settings.threaded:
            self._start_states = None  # the dataset may draw from any of them, so all are kept
        for number, _ in islice(iter(self.next, None), batches_to_skip):
            self.mark_delivered(number)

    def resume(self, saved: Position) -> None:
        """Puts the sampler after the saved batches. The caller restores the global generators."""
        if len(saved.generators) != len(self._state.generators):
            raise ValueError("cannot resume: the saved loader had another generator= or sampler")
        users_epoch = self._state.epoch
        if saved.done:
            self._sampler = Remainder(self._settings, self.position)
        replays = bool(saved.done) or not self._state_holds_position(saved)
        first = self._restart(saved, replays)
        if saved.delivered > saved.first_number and replays:
            self._skip_delivered(saved.delivered - saved.first_number, first)
        elif saved.finished and first is not _END:  # it has already turned to the next epoch
            self._state.load(saved.sampler_state)
            self._indices, self._peeked = iter(()), deque()
        self._count = saved.delivered
        self._total = None if self._total is None else self._count
        self.resumed_midway = bool(saved.delivered or saved.also_delivered)
        if not self.has_more():
            self._state.set_epoch(max(users_epoch or 0, self._state.epoch or 0))

    def _state_holds_position(self, saved: Position) -> bool:
        """Whether the sampler's state moves as it goes. Some hold only what decides the order."""
        if self._state.stateful is None or saved.sampler_state is None:
            return False
        self._rewind(saved, saved.sampler_state)
        states = [fingerprint(self._state.snapshot()) for _ in islice(self._state.stateful, 2)]
        return states[0] != states[1] if len(states) == 2 else saved.delivered != 1

    def _restart(self, saved: Position, replays: bool) -> Any:
        """Calls iter(sampler) as the saved epoch did, and returns the first indices from it."""
        self._rewind(saved, saved.first_sampler_state if replays else saved.sampler_state)
        self._indices = iter(self._sampler)
        if saved.base_seed_drawn_late:
            draw_base_seed(self._settings.generator)
        if self._peek() is _END and not saved.done and (replays or not saved.delivered):
            # The state is from before iter(sampler), and still said that an epoch had ended.
            self._indices, self._peeked, self._total = iter(self._sampler), deque(), None
        return self._peek()

    def _skip_delivered(self, count: int, first: Any) -> None:
        """Drops the delivered indices, and checks that the last of them are the saved ones."""
        self._peeked.clear()
        last = next(islice(chain([first], self._indices), count - 1, None), _END)
        if last is _END or self.position.last_checksum not in (None, checksum(last)):
            raise ValueError(ANOTHER_ORDER)

    def _rewind(self, saved: Position, sampler_state: Any) -> None:
        if self._streams:
            self._streams.rewind()
        generators.set_global_states(saved.global_random)
        for generator, state in zip(self._state.generators, saved.generators, strict=True):
            generators.set_state(generator, state)
        self._state.set_epoch(saved.sampler_epoch)
        self._state.load(sampler_state)

    def has_more(self) -> bool:
        while self._count in self.position.also_delivered and self._peek() is not _END:
            self._take()
            self._advance()
        return self._peek() is not _END

    def next(self) -> tuple[int, Any] | None:
        """Returns the number and the indices of the next batch that is yet to be delivered."""
        return self._take() if self.has_more() else None

    def place_of(self, number: int) -> int | None:
        """Where a batch starts in the order of all ranks, if its draws depend on that."""
        return None

    def record(self, indices: Any, has_batch: bool, skipped: list[int]) -> None:
        """Notes what became of a batch's indices. `skipped` holds offsets among them."""
        self.thread = threading.get_ident()
        if has_batch:
            self.recent.append(Delivered(indices, skipped, []))
        elif self.recent:
            self.recent[-1].dropped.append(indices)
        if self.group_size > 1 and not self.was_joint:
            before, self._collectives = self._collectives, collectives()
            self.was_joint = before not in (None, self._collectives)

    def mark_delivered(self, number: int) -> None:
        self.position.also_delivered.append(number)
        self._advance()

    def checkpoint(self) -> Position:
        """Returns the position, with the fields that only a saved state needs."""
        position = replace(self.position, also_delivered=sorted(self.position.also_delivered))
        position.finished = position.delivered == self._total
        if self._last is not _END:
            position.last_checksum = checksum(self._last)
        return position

    def _peek(self) -> Any:
        if not self._peeked:
            with self.drawing():
                self._peeked.append(next(self._indices, _END))
            if self._start_states:  # keep only the streams that the sampler turns out to use
                self.position.global_random = generators.changed_since(self._start_states)
                self._start_states = None
            if self._peeked[0] is _END:
                self._total = self._count
        return self._peeked[0]

    def _take(self) -> tuple[int, Any]:
        number, indices = self._count, self._peeked.popleft()
        if type(indices) is list:
            indices = indices.copy()  # a sampler may go on to reuse its list
            if type(self._sampler) is BatchSampler and len(indices) < self._sampler.batch_size:
                self._total = number + 1
        self._ahead[number] = indices, self._state.snapshot()
        self._count += 1
        return number, indices

    def _advance(self) -> None:
        """Moves `position.delivered` past the delivered batches that follow without a gap."""
        position = self.position
        while position.delivered in position.also_delivered and position.delivered in self._ahead:
            position.also_delivered.remove(position.delivered)
            self._last, position.sampler_state = self._ahead.pop(position.delivered)
            position.delivered += 1
