"""How far the training loop has come in an epoch. Prefetched batches do not count."""

import os
import zlib
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import distributed

_ALIKE_ON_ALL_RANKS = ("batches", "first_counters", "first_epochs")  # of a stream's state


def rank_and_world_size() -> tuple[int, int]:
    """Reads them from the process group, or before there is one from the launcher's variables."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() else 0, max(int(size), 1) if size.isdecimal() else 1


def checksum(indices: Any) -> int:
    """A CRC of a batch's indices, the same in any process and for any type of integer."""

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            return value.tolist()
        if isinstance(value, list | tuple | range):
            return [plain(each) for each in value]
        return int(value) if isinstance(value, Integral) else value if type(value) is str else None

    return zlib.crc32(repr(plain(indices)).encode())


@dataclass
class Position:
    """A place in an epoch. The fields are the saved format, described in docs/checkpoints.md."""

    epoch: int
    rank: int
    base_seed: int = 0
    reuses: int = 0  # epochs that persistent workers have had before this one
    pipe_seed: int | None = None

    # What the order was drawn from, as it was before the first draw.
    global_random: dict[str, Any] = field(default_factory=dict)
    generators: list[Any] = field(default_factory=list)
    base_seed_drawn_late: bool = False  # between iter(sampler) and its first next()
    sampler_epoch: int | None = None
    first_sampler_state: Any = None

    delivered: int = 0  # every batch numbered below this has been delivered,
    also_delivered: list[int] = field(default_factory=list)  # and these, out of order
    finished: bool = False  # the sampler is known to have nothing more
    sampler_state: Any = None  # a stateful sampler's, after batch `delivered - 1`
    last_checksum: int | None = None  # of batch `delivered - 1`

    streams: list[dict[str, Any]] = field(default_factory=list)  # one per worker, for iterables
    next_worker: int = 0

    order_key: int | None = None  # what `shard=True` shuffles with
    ranks: int | None = None  # among which `shard=True` deals this epoch
    spreads: bool = False  # whether it fills up a small last step from the one before

    # Set once the epoch has gone on with another batch size or other ranks.
    done: list[list[int]] = field(default_factory=list)  # runs of places that came before that
    first_number: int = 0  # of the first batch since
    source: dict[str, Any] | None = None  # the order, where the loader's sampler does not give it
    done_checksum: list[int] | None = None  # the start, stop and CRC of a batch within `done`

    @property
    def is_peek(self) -> bool:
        """Whether the epoch was left after its first batch, as by `next(iter(loader))`."""
        return self.delivered == 1

    def resumed_on(self, rank: int) -> "Position":
        """Returns a copy to go on from. Lightning gives every rank the first one's state."""
        twin = replace(self, also_delivered=[*self.also_delivered], streams=[*self.streams])
        if rank != self.rank:
            twin.rank, twin.last_checksum = rank, None
            twin.done_checksum = self.done_checksum if self.source else None
            twin.streams = [
                {name: each[name] for name in _ALIKE_ON_ALL_RANKS if name in each}
                for each in self.streams
            ]
        return twin

    def advance_stream(self, worker: int, state: dict[str, Any]) -> None:
        """Records a worker's stream after a batch, and keeps what a replay starts from."""
        first = {name: v for name, v in self.streams[worker].items() if name.startswith("first_")}
        self.streams[worker], self.next_worker = first | state, (worker + 1) % len(self.streams)
