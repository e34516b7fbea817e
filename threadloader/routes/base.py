"""What the routes have in common. A route is made afresh for every epoch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..batches.delivery import Delivery
from ..engine.jobs import Part

if TYPE_CHECKING:
    from .worker import Worker


@dataclass(frozen=True)
class Epoch:
    key: int  # with a sample's position, it decides every draw that is not the user's own
    seeded: bool  # it decides the user's draws too
    skips: bool
    batched: bool
    drop_last: bool
    threaded: bool
    delivery: Delivery
    pipe_seed: int | None = None  # what a DataPipe shuffles with, alike on all workers and ranks
    rank: int = 0
    world_size: int = 1
    streams: list[dict[str, Any]] | None = None  # where each worker's stream resumes


class Request(NamedTuple):
    number: int  # of the batch in its epoch
    indices: Any  # a list, or one index without batching
    worker: int


class Failure(NamedTuple):
    offset: int  # in the batch
    sample: Any
    path: str | None
    error: Exception


@dataclass
class Loaded:
    batch: Any = None
    size: int = 0  # samples in the batch; with none there is no batch
    failures: list[Failure] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    stream_ended: bool = False  # this worker's stream has nothing after this
    stream_state: dict[str, Any] | None = None

    @property
    def has_batch(self) -> bool:
        """A sampler may ask for an empty one."""
        return bool(self.size or not (self.failures or self.stream_ended))


class Work(NamedTuple):
    parts: list[Part]
    # Runs on the training thread, with the results of the parts.
    finish: Callable[[list[Any]], Loaded] = lambda results: results[0]
    # Then the training thread runs the parts: handing them to a worker would cost it more.
    is_tiny: bool = False


class Route:
    # If not, the workers need no isolation, and nothing is patched.
    runs_user_code = True
    # If not, fewer workers could only be slower.
    may_hold_gil = True

    def begin(self, worker: "Worker") -> None:
        """Runs on each worker before its first batch of the epoch."""

    def work(self, request: Request) -> Work:
        """Runs on the training thread."""
        raise NotImplementedError


def name_sample(index: Any, path: str | None) -> str:
    return f"{path} (index {index})" if path else f"the sample at index {index!r}"
