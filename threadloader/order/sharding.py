"""`shard=True`: cuts one global order into the batches of all ranks."""

from collections.abc import Iterator, Sized
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch import distributed
from torch.utils import data
from torch.utils.data import DataLoader as TorchLoader

from ..isolation.streams import derive_seed
from .group import group_size
from .permutation import permutation

_LOOKED_UP_AT_ONCE = 4096  # places


class Shares(NamedTuple):
    """Divides the positions from `start` to `stop` of the global order into ranks' batches.

    At each step every rank in turn gets a run of consecutive positions.

    So after any step, the ranks together have had everything up to one place.
    """

    start: int
    stop: int
    ranks: int
    batch_size: int
    drop_last: bool
    spreads: bool = False  # a small last step is filled up from the one before

    @property
    def steps(self) -> int:
        steps, rest = divmod(self.stop - self.start, self.ranks * self.batch_size)
        return steps + bool(rest and not self.drop_last)

    @property
    def is_even(self) -> bool:
        """Whether every rank has a batch at every step."""
        return self.stop - self.start >= self.steps * self.ranks

    def steps_of(self, rank: int) -> int:
        return self.steps - bool(self.steps and not self.places(self.steps - 1, rank))

    def places(self, step: int, rank: int) -> range:
        batch = step * self.ranks + rank
        return range(self._start_of(batch), self._start_of(batch + 1))

    def _start_of(self, batch: int) -> int:
        """Returns the position at which a rank's batch starts.

        The last step is shared out evenly, or the last two if it has too few samples.
        """
        batches = self.steps * self.ranks
        least = (self.batch_size + 1) // 2 if self.spreads else 1
        full = batches if self.drop_last else max(batches - self.ranks, 0)
        if full and not self.drop_last and self._after(full) < self.ranks * least:
            full -= self.ranks
        if batch <= full:
            return self.start + batch * self.batch_size
        size, larger = divmod(self._after(full), max(batches - full, 1))
        evened = min(batch, batches) - full
        return self.start + full * self.batch_size + evened * size + min(evened, larger)

    def _after(self, full_batches: int) -> int:
        return self.stop - self.start - full_batches * self.batch_size


class ShardSampler(data.DistributedSampler[int]):
    """This rank's indices. It is a DistributedSampler so that Lightning leaves it alone."""

    def __init__(self, dataset: Any, shuffle: bool, batch_size: int, drop_last: bool) -> None:
        self.dataset, self.shuffle = dataset, shuffle
        self.batch_size, self.drop_last = batch_size, drop_last
        self.spreads = False  # see Shares
        self.epoch = 0
        self.epoch_was_set = False  # since the loader last looked
        self.plan: tuple[int, Shares, int] | None = None  # the next iter()'s key and first step

    # Read at each use, since a loader may be built before the process group.
    num_replicas: Any = property(lambda _: group_size())
    rank: Any = property(lambda _: distributed.get_rank() if group_size() > 1 else 0)
    num_samples: Any = property(len)
    total_size: Any = property(lambda self: len(self.dataset))

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.epoch_was_set = epoch, True

    def shares(self, start: int = 0) -> Shares:
        stop, ranks = self.total_size, self.num_replicas
        return Shares(start, stop, ranks, self.batch_size, self.drop_last, self.spreads)

    def batches(self) -> Iterator[list[int]]:
        key, shares, first = self.plan or (unseeded_key(self.epoch), self.shares(), 0)
        self.plan = None
        return _batches(shares, self.rank, first, key if self.shuffle else None)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.batches())

    def __len__(self) -> int:
        shares = self.shares()
        last = range(shares.steps)[-2:]
        evened = sum(len(shares.places(step, self.rank)) for step in last)
        return last.start * self.batch_size + evened


class ShardBatchSampler(data.BatchSampler):
    """This rank's batches. It has BatchSampler's arguments, by which Lightning rebuilds it."""

    sampler: ShardSampler

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        shuffle = getattr(sampler, "shuffle", False)
        dataset = sampler.dataset if isinstance(sampler, ShardSampler) else sampler.data_source
        own = ShardSampler(dataset, shuffle, batch_size, drop_last)
        super().__init__(own, batch_size, drop_last)

    @property
    def num_processes(self) -> int:
        """The world size, under the name that Accelerate's `total_batch_size` reads."""
        return self.sampler.num_replicas

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        return self.sampler.shares().steps_of(self.sampler.rank)


def must_spread(on_error: str) -> bool:
    """Whether to avoid tiny batches: one bad file could empty one, and cost its rank a step."""
    return on_error == "skip" and group_size() > 1


def unseeded_key(epoch: int) -> int:
    """Returns the key for shuffling when the ranks have no seed in common."""
    return derive_seed("shard", epoch)


def _batches(shares: Shares, rank: int, first: int, key: int | None) -> Iterator[list[int]]:
    index_at = np.asarray if key is None else permutation(shares.stop, key)
    runs = (shares.places(step, rank) for step in range(first, shares.steps_of(rank)))
    while block := list(islice(runs, max(_LOOKED_UP_AT_ONCE // shares.batch_size, 1))):
        places = np.concatenate([np.arange(run.start, run.stop) for run in block])
        indices = iter(index_at(places).tolist())
        yield from (list(islice(indices, len(run))) for run in block)


def install_samplers(loader: TorchLoader[Any], arguments: dict[str, Any]) -> None:
    """Replaces the samplers that torch's constructor has made from `arguments`."""
    dataset, batches = loader.dataset, arguments["batch_sampler"]
    if isinstance(dataset, data.IterableDataset) or not isinstance(dataset, Sized):
        raise ValueError(
            f"shard=True needs a map-style dataset with a length, and {type(dataset).__name__} is "
            "not one. A stream has to divide itself among the ranks."
        )
    # Lightning passes our own samplers back when it rebuilds a loader.
    sampler = arguments["sampler"] if batches is None else getattr(batches, "sampler", batches)
    if sampler is not None and not isinstance(sampler, ShardSampler):
        name = "sampler" if batches is None else "batch_sampler"
        raise ValueError(f"shard=True decides each rank's indices itself, so leave out {name}=")
    if arguments["shuffle"] and arguments["generator"] is not None:
        raise ValueError(
            "shard=True shuffles alike on all ranks, so generator= cannot decide the order. "
            "Pass seed= instead."
        )
    if batches is None:
        shuffle = bool(arguments["shuffle"]) if sampler is None else sampler.shuffle
        sampler = ShardSampler(dataset, shuffle, 1, False)
        if loader.batch_size is not None:
            batches = ShardBatchSampler(sampler, loader.batch_size, loader.drop_last)
            sampler = batches.sampler
    vars(loader).update(sampler=sampler, batch_sampler=batches)
