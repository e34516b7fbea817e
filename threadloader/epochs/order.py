"""The indices of an epoch, numbered, and the way back into the middle of them."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler

from ..isolation import generators
from ..isolation.streams import Streams
from ..snapshots import fingerprint, is_stateful, snapshot_of
from .position import Position, checksum

_END: Any = object()


def draw_base_seed(generator: torch.Generator | None) -> None:
    """Uses up the number that torch's loader takes for its workers' seeds."""
    torch.empty((), dtype=torch.int64).random_(generator=generator)


def _nested(sampler: Any) -> list[Any]:
    """A batch sampler, the sampler inside it, and so on."""
    chain: list[Any] = []
    while sampler is not None and all(sampler is not each for each in chain):
        chain.append(sampler)
        names = getattr(sampler, "__dict__", {})
        sampler = names.get("sampler", names.get("batch_sampler"))
    return chain


class Order:
    def __init__(
        self, sampler: Any, generator: Any, position: Position, streams: Streams | None
    ) -> None:
        """With `streams`, the sampler draws from those and not from the program's."""
        self.position = position
        self._sampler = sampler
        self._loader_generator = generator
        self._streams = streams
        chain = _nested(sampler)
        self._stateful: Any = next(filter(is_stateful, chain), None)
        self._with_epoch = next(
            (
                each
                for each in chain
                if hasattr(each, "set_epoch") and type(getattr(each, "epoch", None)) is int
            ),
            None,
        )
        held = (value for each in chain for value in getattr(each, "__dict__", {}).values())
        owned = filter(generators.is_generator, [generator, *held])
        self._generators = list({id(each): each for each in owned}.values())
        self._indices: Iterator[Any] = iter(())
        self._peeked: deque[Any] = deque()
        self._count = 0  # batches taken from the sampler
        self._total: int | None = None
        self._ahead: dict[int, tuple[Any, Any]] = {}  # indices and sampler state, by number
        self._first = self._last = _END
        self._start_states: dict[str, Any] | None = None

    def drawing(self) -> AbstractContextManager[None]:
        return self._streams.active() if self._streams else nullcontext()

    def note_start(self) -> None:
        """Call just before iter(sampler)."""
        position = self.position
        if not self._streams:
            position.global_random = self._start_states = generators.global_states()
        position.generators = [generators.state_of(each) for each in self._generators]
        position.sampler_epoch = getattr(self._with_epoch, "epoch", None)
        position.sampler_state = position.first_sampler_state = self._snapshot()

    def start(self, indices: Iterator[Any], keeps_all_random: bool) -> None:
        self._indices = indices
        if keeps_all_random:
            self._start_states = None

    def resume(self, saved: Position) -> None:
        """Draws the saved order again, and passes over what was delivered.

        This changes the program's random streams, which the caller puts back.
        """
        position, same_rank = self.position, self.position.rank == saved.rank
        if len(saved.generators) != len(self._generators):
            raise ValueError("cannot resume: the saved loader had another generator= or sampler")
        users_epoch = getattr(self._with_epoch, "epoch", None)
        replays = not self._knows_its_place(saved)
        self._go_back(saved, saved.first_sampler_state if replays else saved.sampler_state)
        self._indices = iter(self._sampler)
        if saved.base_seed_drawn_late:
            draw_base_seed(self._loader_generator)

        first = self._peek()
        if first is _END and (replays or not saved.delivered):
            # The state is from before iter(sampler), and still said that an epoch had ended.
            self._indices, self._peeked, self._total = iter(self._sampler), deque(), None
            first = self._peek()
        if saved.delivered and replays:
            self._peeked.clear()
            last = (
                first
                if saved.delivered == 1
                else next(islice(self._indices, saved.delivered - 2, None), _END)
            )
            if last is _END or (same_rank and saved.last_checksum not in (None, checksum(last))):
                raise ValueError(
                    "cannot resume: the sampler does not give the saved epoch's order again. Give "
                    "it state_dict() and load_state_dict(), or a seeded generator to draw from."
                )
        elif saved.finished and first is not _END:  # it has already turned to the next epoch
            self._load(saved.sampler_state)
            self._indices, self._peeked = iter(()), deque()
        self._count = position.delivered
        if self._total is not None:
            self._total = self._count
        if not same_rank:
            position.first_checksum = position.last_checksum = None
        if not self.has_more() and self._with_epoch is not None:
            self._set_epoch(max(users_epoch or 0, self._with_epoch.epoch))

    def _go_back(self, saved: Position, sampler_state: Any) -> None:
        if self._streams:
            self._streams.rewind()
        generators.set_global_states(saved.global_random)
        for generator, state in zip(self._generators, saved.generators, strict=True):
            generators.set_state(generator, state)
        self._set_epoch(saved.sampler_epoch)
        self._load(sampler_state)

    def _knows_its_place(self, saved: Position) -> bool:
        """A sampler's state may hold only what decides the order. Then it stands still."""
        if self._stateful is None or saved.sampler_state is None:
            return False
        self._go_back(saved, saved.sampler_state)
        states = [fingerprint(self._snapshot()) for _ in islice(self._stateful, 2)]
        return states[0] != states[1] if len(states) == 2 else saved.delivered != 1

    @property
    def exhausted(self) -> bool:
        return self._total is not None

    def has_more(self) -> bool:
        while self._count in self.position.also_delivered and self._peek() is not _END:
            self._take()
            self._close_gap()
        return self._peek() is not _END

    def next(self) -> tuple[int, Any] | None:
        """The number and the indices of the next batch that is yet to be delivered."""
        return self._take() if self.has_more() else None

    def pass_over(self, count: int) -> None:
        for number, _ in islice(iter(self.next, None), count):
            self.mark_delivered(number)

    def mark_delivered(self, number: int) -> None:
        self.position.also_delivered.append(number)
        self._close_gap()

    def saved(self) -> Position:
        position = self.position
        return replace(
            position,
            also_delivered=sorted(position.also_delivered),
            finished=position.delivered == self._total,
            first_checksum=position.first_checksum
            if self._first is _END
            else checksum(self._first),
            last_checksum=position.last_checksum if self._last is _END else checksum(self._last),
        )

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
        self._ahead[number] = indices, self._snapshot()
        self._count += 1
        return number, indices

    def _close_gap(self) -> None:
        position = self.position
        while position.delivered in position.also_delivered and position.delivered in self._ahead:
            position.also_delivered.remove(position.delivered)
            self._last, position.sampler_state = self._ahead.pop(position.delivered)
            if position.delivered == 0:
                self._first = self._last
            position.delivered += 1

    def _snapshot(self) -> Any:
        try:
            return None if self._stateful is None else snapshot_of(self._stateful)
        except Exception:  # torch's loader never asks, so it must not matter; a replay serves
            return None

    def _load(self, state: Any) -> None:
        if self._stateful is not None and state is not None:
            self._stateful.load_state_dict(copy.deepcopy(state))

    def _set_epoch(self, epoch: int | None) -> None:
        if self._with_epoch is not None and epoch is not None:
            self._with_epoch.set_epoch(epoch)
