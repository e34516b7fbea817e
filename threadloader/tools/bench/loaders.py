"""Starts and stops the two loaders that `bench` compares."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import Sampler

from ...loader import DataLoader
from .workload import Workload

# Starts a loader, gives its (images, labels) batches without end, and stops it on leaving.
Start = Callable[[Workload], contextlib.AbstractContextManager[Iterator[Any]]]


class Repeat(Sampler[int]):
    """One epoch too long to finish, so that a small folder is not timed on its restarts."""

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices = indices

    def __len__(self) -> int:
        return 2**31 - 1

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(itertools.cycle(self.indices), len(self))


def loader_arguments(workload: Workload) -> dict[str, Any]:
    return {
        "dataset": workload.dataset(),
        "sampler": Repeat(workload.indices()),
        "batch_size": workload.batch_size,
        "num_workers": workload.workers,
        "persistent_workers": True,
    }


@contextlib.contextmanager
def start_torch(workload: Workload, **changes: Any) -> Iterator[Iterator[Any]]:
    batches: Any = iter(TorchLoader(**loader_arguments(workload) | changes))
    try:
        yield batches
    finally:
        # torch has no public way, and workers left running would slow the next measurement.
        batches._shutdown_workers()


@contextlib.contextmanager
def start_threadloader(workload: Workload) -> Iterator[Iterator[Any]]:
    with contextlib.closing(DataLoader(**loader_arguments(workload))) as loader:
        yield iter(loader)


def explain_threadloader(workload: Workload) -> str:
    return DataLoader(**loader_arguments(workload)).explain()
