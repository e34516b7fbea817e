"""The values that pass between an epoch and its fetcher."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..batches.delivery import Delivery
from ..cache.images import ImageCache
from ..images.local import Report
from ..settings import Settings
from .epoch_counters import Baseline


class Epoch(NamedTuple):
    """What is fixed for the length of an epoch."""

    settings: Settings
    key: int  # with `seed=`, it seeds each sample by its position
    delivery: Delivery
    pipe_seed: int | None  # what a DataPipe shuffles with, alike on all workers and ranks
    rank: int
    world_size: int
    saved_streams: list[dict[str, Any]]  # where each worker resumes an iterable dataset
    cache: ImageCache | None = None
    baseline: Baseline | None = None  # of an iterable dataset


class Request(NamedTuple):
    number: int  # of the batch in its epoch
    indices: Any  # a list, or one index without batching
    worker: int  # the one that torch would give this batch to
    place: int | None = None  # of its first sample in the order of all ranks, under `shard=True`

    @property
    def batch_key(self) -> int | str:
        """What the draws for the batch as a whole depend on, besides the epoch."""
        return self.number if self.place is None else f"at {self.place}"

    def sample_key(self, offset: int) -> tuple[int | str, int]:
        """What a sample's draws depend on, besides the epoch: a series, and its number there."""
        return (self.number, offset) if self.place is None else ("place", self.place + offset)


class Failure(NamedTuple):
    """A sample that `on_error="skip"` left out."""

    offset: int  # in the batch
    sample: Any
    path: str | None
    error: Exception


@dataclass
class Loaded:
    """The outcome of a request."""

    batch: Any = None
    size: int = 0  # samples in the batch
    failures: list[Failure] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    stream_ended: bool = False  # this worker's stream has nothing after this
    stream_state: dict[str, Any] | None = None
    images: Report = field(default_factory=Report)  # what became of them, for explain()
    kernel_seconds: float = 0.0  # in which the kernel read files and made pixels
    fastest_sample: float = math.inf  # seconds, if the samples were made one by one

    @property
    def has_batch(self) -> bool:
        """Whether there is a batch to deliver, even an empty one that the sampler asked for."""
        return bool(self.size or not (self.failures or self.stream_ended))


def name_sample(index: Any, path: str | None) -> str:
    return f"{path} (index {index})" if path else f"the sample at index {index!r}"
