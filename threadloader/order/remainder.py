"""The rest of an epoch that goes on with another batch size or other ranks."""

from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice
from typing import Any

from torch.utils import data

from ..settings import Settings
from .layout import layout_of, sampler_of
from .position import Position, checksum

ANOTHER_ORDER = (
    "cannot resume: the sampler does not give the saved epoch's order again. Give it state_dict() "
    "and load_state_dict(), or a seeded generator to draw from."
)


class Remainder:
    """Stands in for the batch sampler: draws the order again, and batches what is not done."""

    def __init__(self, settings: Settings, position: Position) -> None:
        self._settings, self._position = settings, position
        self._layout, self._sampler = layout_of(settings), sampler_of(settings)

    def __iter__(self) -> Iterator[Any]:
        layout, indices = self._layout, self._not_done()
        if layout.kind == "distributed":  # evened out as that sampler does it
            rest = list(indices)
            count = (len(rest) + (layout.ranks - 1) * layout.pads) // layout.ranks
            indices = islice(cycle(rest), self._sampler.rank, count * layout.ranks, layout.ranks)
        if layout.batch_size is None:
            yield from indices
        else:
            yield from data.BatchSampler(indices, layout.batch_size, layout.drop_last)

    def _not_done(self) -> Iterator[Any]:
        order, place = self._whole_order(), 0
        if check := self._position.done_checksum:
            start, place, expected = check
            batch = list(islice(order, start, place))
            if expected != checksum(batch if self._layout.batch_size or not batch else batch[0]):
                raise ValueError(ANOTHER_ORDER)
        for start, stop in self._position.done:
            yield from islice(order, max(start - place, 0))
            count, place = stop - max(start, place), stop
            next(islice(order, count, count), None)
        yield from order

    def _whole_order(self) -> Iterator[Any]:
        sampler = self._sampler if self._position.source is None else self._saved_sampler()
        order = iter(sampler)
        first = list(islice(order, 1))
        # A state from before iter(sampler) may still say that an epoch had ended.
        return chain(first, order) if first else iter(sampler)

    def _saved_sampler(self) -> Iterable[int]:
        source, everything = self._position.source or {}, range(self._layout.length or 0)
        if not source["shuffle"]:
            return everything
        if source["seed"] is None:
            return data.RandomSampler(everything, generator=self._settings.generator)
        sampler = data.DistributedSampler[int](everything, 1, 0, seed=source["seed"])  # type: ignore[arg-type]
        sampler.set_epoch(source["epoch"])
        return sampler
