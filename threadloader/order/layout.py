"""How a loader cuts an order into batches and deals them, and a position's move to another cut."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data

from ..settings import Settings
from .position import Position, rank_and_world_size
from .sharding import ShardSampler, Shares, must_spread

Runs = list[list[int]]  # the start and stop of each run of places, in order and apart


@dataclass(frozen=True)
class Layout:
    """How an epoch is cut into batches and dealt to ranks.

    The fields are the saved format, described in docs/checkpoints.md.
    """

    # "shard", "distributed" and "plain" are one order of the whole dataset for all ranks. "own" is
    # any other sampler's, for this rank alone. Of "batches" and "stream" the samples are unknown.
    kind: str
    batch_size: int | None = None
    drop_last: bool = False
    ranks: int = 1  # that share the order
    rank: int = 0  # the sampler's, which may be given without a process group
    length: int | None = None  # of the order
    shuffle: bool | None = None
    seed: int | None = None  # a DistributedSampler's
    pads: bool = False  # a DistributedSampler repeats samples to even out the ranks, or drops some
    in_order: bool = True
    spreads: bool = False  # see Shares

    @property
    def is_global(self) -> bool:
        return self.kind in ("shard", "distributed", "plain")

    def shares(self, done: int) -> Shares | None:
        """Deals what is left after `done` positions to the ranks. None if the length is unknown."""
        if self.length is None:
            return None
        left, ranks = max(self.length - done, 0), self.ranks
        if self.kind == "distributed":
            left, ranks = (left + (ranks - 1) * self.pads) // ranks, 1
        return Shares(done, done + left, ranks, self.batch_size or 1, self.drop_last, self.spreads)

    def steps(self, done: int = 0) -> int | None:
        shares = self.shares(done)
        return None if shares is None else shares.steps


def sampler_of(settings: Settings) -> Any:
    """Returns the sampler of single indices, or None if a batch sampler hides it."""
    batches = settings.index_sampler
    if type(batches) is data.BatchSampler:
        return batches.sampler
    return None if settings.batched else batches


def is_torchs_distributed(sampler: Any) -> bool:
    return getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__


def layout_of(settings: Settings) -> Layout:
    batches, sampler = settings.index_sampler, sampler_of(settings)
    size = getattr(batches, "batch_size", None)
    layout = Layout(
        "stream" if settings.iterable else "batches",
        size if type(size) is int else None,
        bool(getattr(batches, "drop_last", False)) and sampler is not batches,
        in_order=bool(settings.in_order or not settings.threaded),
    )
    if isinstance(shards := settings.sampler, ShardSampler) and settings.shard:
        layout = replace(layout, kind="shard", spreads=must_spread(settings.on_error))
        return _of_all_ranks(layout, shards)
    if settings.iterable or sampler is None:
        return layout
    if sampler is batches:
        layout = replace(layout, batch_size=None)
    if is_torchs_distributed(sampler):
        seed, pads = int(sampler.seed), not sampler.drop_last
        return _of_all_ranks(replace(layout, kind="distributed", seed=seed, pads=pads), sampler)
    layout = replace(layout, kind="own")
    with suppress(Exception):  # torch's loader does not ask for it
        layout = replace(layout, length=len(sampler))
    shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
    if (shuffle or type(sampler) is data.SequentialSampler) and rank_and_world_size()[1] == 1:
        is_whole = layout.length == len(sampler.data_source)
        return replace(layout, kind="plain", shuffle=shuffle) if is_whole else layout
    return layout


def _of_all_ranks(layout: Layout, sampler: Any) -> Layout:
    ranks, shuffle = int(sampler.num_replicas), bool(sampler.shuffle)
    rank, length = int(sampler.rank), len(sampler.dataset)
    return replace(layout, ranks=ranks, rank=rank, length=length, shuffle=shuffle)


def as_counted(layout: Layout, position: Position | None) -> Layout:
    """The layout that `position` is counted in: a process group may have come or gone since."""
    if position and position.ranks:
        return replace(layout, ranks=position.ranks, spreads=position.spreads)
    return layout


def is_at_end(position: Position, layout: Layout | None) -> bool:
    if position.streams:
        return all(each.get("ended") for each in position.streams)
    return position.finished or layout is not None and position.delivered == layout.steps()


def move(position: Position, old: Layout, new: Layout) -> Position:
    """Returns the same point of the epoch, counted in the batches of `new`.

    They are numbered so that the last has the number that it has in a whole epoch.
    """
    done, check = _done(position, old), position.done_checksum
    last = _places_of(position, old, position.delivered - 1, position.delivered)
    if old.ranks == 1 and len(last) == 1 and position.last_checksum is not None:
        check = [last[0][0], min(last[0][1], old.length or sys.maxsize), position.last_checksum]
    source = position.source
    if source is None and old.kind != "shard" and "distributed" in (old.kind, new.kind):
        source = {"shuffle": old.shuffle, "seed": old.seed, "epoch": position.sampler_epoch}
    count = sum(stop - start for start, stop in done)
    steps, left = new.steps(), new.steps(count)
    first = position.delivered if steps is None or left is None else steps - left
    return replace(
        position,
        done=done,
        done_checksum=check,
        source=source,
        ranks=new.ranks if new.kind == "shard" else None,
        spreads=new.spreads,
        first_number=first,
        delivered=first,
        also_delivered=[],
        finished=False,
        last_checksum=None,
    )


def _done(position: Position, layout: Layout) -> Runs:
    """Returns the positions in the global order that the ranks have delivered between them."""
    if layout.kind == "shard":
        shares = layout.shares(position.done[0][1] if position.done else 0)
        assert shares is not None
        return [[0, shares.places(position.delivered - position.first_number, 0).start]]
    runs = [[0, 0], *position.done, *_places_of(position, layout, 0, position.delivered)]
    for number in position.also_delivered:
        runs += _places_of(position, layout, number, number + 1)
    if is_at_end(position, layout):  # with what drop_last left out
        runs.append([0, sys.maxsize if layout.length is None else layout.length])
    return _merged(runs)


def _places_of(position: Position, layout: Layout, first: int, end: int) -> Runs:
    """The places in the batches numbered from `first` to `end`, which pass over those done."""
    per_step = layout.ranks * (layout.batch_size or 1)
    start, stop = (max(each - position.first_number, 0) * per_step for each in (first, end))
    runs = []
    for done_start, done_stop in position.done:
        if start < min(stop, done_start):
            runs.append([start, min(stop, done_start)])
            start = runs[-1][1]
        if start >= done_start:
            start, stop = start + done_stop - done_start, stop + done_stop - done_start
    return [*runs, [start, stop]] if start < stop else runs


def _merged(runs: Iterable[list[int]]) -> Runs:
    merged: Runs = []
    for start, stop in sorted(runs):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged
