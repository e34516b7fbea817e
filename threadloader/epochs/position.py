"""How far the training loop has come in an epoch. Prefetched batches do not count."""

import zlib
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch


def checksum(indices: Any) -> int:
    """Of a batch's indices; the same in any process, whatever type the integers have."""

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            return value.tolist()
        if isinstance(value, list | tuple | range):
            return [plain(each) for each in value]
        return int(value) if isinstance(value, Integral) else value if type(value) is str else None

    return zlib.crc32(repr(plain(indices)).encode())


@dataclass
class Position:
    """Its fields are the saved format, version 1. docs/checkpoints.md describes them."""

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
    first_checksum: int | None = None
    last_checksum: int | None = None  # of batch `delivered - 1`

    streams: list[dict[str, Any]] = field(default_factory=list)  # one per worker, for iterables
    next_worker: int = 0
