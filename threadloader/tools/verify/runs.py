"""Runs a copy of a loader on torch's worker processes or on threads."""

import copy
import multiprocessing
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ...isolation.current import current
from ...isolation.gate import TurnsWarning
from ...isolation.generators import keeping_global_states
from ...isolation.snapshot import Snapshot
from ...loader import DataLoader
from ...settings import Settings
from .digests import Entry, digest

_TIMEOUT_SECONDS = 30  # for a batch, unless the loader has a timeout
_WORKERS = 2  # for a loader that has none
_CROWD = 8  # workers, to provoke a race
_SWITCH_SECONDS = 1e-5  # after which a thread hands on the GIL meanwhile


@dataclass
class Run:
    """What one run gave. `digests` and `indices` have a list for each epoch, with its batches."""

    digests: list[list[list[Entry]]] = field(default_factory=list)
    indices: list[list[Any]] = field(default_factory=list)
    seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)
    error: Exception | None = None


class _OnProcesses(TorchLoader[Any]):
    def _get_iterator(self) -> Any:  # also after install() has put torch's own class on threads
        return _MultiProcessingDataLoaderIter(self)


class _Unpaced(DataLoader[Any]):
    """Lets all workers run at once, also where fewer would be faster."""

    def _get_iterator(self) -> Any:
        self._epoch_control.history.pacer_for = lambda *_: None  # type: ignore[method-assign]
        return super()._get_iterator()


@contextmanager
def _racing(provokes: bool) -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS if provokes else before)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


class _RecordingSampler:
    """Keeps the indices that its latest iterator has given."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.given = sampler, list[Any]()

    def __iter__(self) -> Iterator[Any]:
        self.given = []
        return map(self._record, self.sampler)  # calls iter() now, in case that draws numbers

    def _record(self, indices: Any) -> Any:
        self.given.append(copy.copy(indices))
        return indices


class Runner:
    """Runs copies of a loader, each from the present random states of the program and sampler."""

    def __init__(self, loader: TorchLoader[Any]) -> None:
        self.settings = Settings.of(loader)
        self.workers = loader.num_workers or _WORKERS
        self.timeout = loader.timeout or _TIMEOUT_SECONDS
        self._provokes = False
        self._persistent = loader.persistent_workers
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        self._context = loader.multiprocessing_context or ("fork" if can_fork else None)

    def on_processes(self, batches: int, epochs: int, digests: bool = True) -> Run:
        arguments = self._arguments(multiprocessing_context=self._context)
        return self._run(_OnProcesses, arguments, batches, epochs, digests)

    def on_threads(self, batches: int, epochs: int, digests: bool = True, **changes: Any) -> Run:
        options = {"native": self.settings.native, "isolation": self.settings.isolation}
        with _racing(self._provokes):
            arguments = self._arguments(**options | changes)
            return self._run(
                _Unpaced if self._provokes else DataLoader, arguments, batches, epochs, digests
            )

    def crowded(self) -> "Runner":
        """Returns one with more workers, which take every chance to race."""
        twin = copy.copy(self)
        twin.workers, twin._provokes = max(self.workers, _CROWD), True
        return twin

    def in_turns(self, batches: int, epochs: int) -> Run:
        """Runs on threads, one sample at a time."""
        init = self.settings.worker_init_fn

        def take_turns(worker: int) -> None:
            current.ticket.take_turns("verify asks for it")
            if init:
                init(worker)

        return self.on_threads(batches, epochs, worker_init_fn=take_turns, native=False)

    def _arguments(self, **changes: Any) -> dict[str, Any]:
        settings = self.settings
        sampler, generator = self._copy_of_order()
        arguments = {
            "num_workers": self.workers,
            "collate_fn": settings.collate_fn,
            "worker_init_fn": settings.worker_init_fn,
            "generator": generator,
            "timeout": self.timeout,
            "prefetch_factor": settings.prefetch_factor,
            "persistent_workers": self._persistent,
        }
        if settings.iterable:
            arguments |= {"batch_size": settings.batch_size, "drop_last": settings.drop_last}
        elif settings.batched:
            arguments["batch_sampler"] = _RecordingSampler(sampler)
        else:
            arguments |= {"batch_size": None, "sampler": _RecordingSampler(sampler)}
        return arguments | changes

    def _copy_of_order(self) -> tuple[Any, Any]:
        """Copies the sampler and the generator, but not the datasets that they refer to."""
        dataset = self.settings.dataset
        inner = Snapshot({"dataset": dataset}).seen.items()
        memo = {key: each for key, each in inner if isinstance(each, data.Dataset)}
        order = self.settings.index_sampler, self.settings.generator
        try:
            return copy.deepcopy(order, memo | {id(dataset): dataset})
        except Exception as error:
            raise TypeError(
                "verify runs each epoch several times on a copy of the sampler, and the loader's "
                f"sampler cannot be copied: {error}"
            ) from error

    def _run(
        self, kind: Any, arguments: dict[str, Any], batches: int, epochs: int, digests: bool
    ) -> Run:
        run, iterator = Run(), None
        recorder = arguments.get("batch_sampler", arguments.get("sampler"))
        with keeping_global_states(), warnings.catch_warnings(record=True, action="always") as said:
            loader, start = kind(self.settings.dataset, **arguments), perf_counter()
            try:
                for _ in range(epochs):
                    run.digests.append([])
                    if not self._persistent:
                        _shut_down(iterator)
                    iterator = iter(loader)
                    given = getattr(recorder, "given", [])
                    run.indices.append(given)
                    for number, batch in enumerate(islice(iterator, batches)):
                        size = self._batch_size(given[number] if given else None)
                        run.digests[-1].append(digest(batch, size) if digests else [])
                        run.seconds = perf_counter() - start
            except Exception as error:
                run.error = error
            finally:
                _shut_down(iterator, by_force="timed out" in str(run.error))
        ours = (each for each in said if each.category is TurnsWarning)
        run.warnings = list(dict.fromkeys(str(each.message) for each in ours))
        return run

    def _batch_size(self, indices: Any) -> int | None:
        if not self.settings.batched:
            return None
        return len(indices) if hasattr(indices, "__len__") else self.settings.batch_size


def _shut_down(iterator: Any, by_force: bool = False) -> None:
    for process in getattr(iterator, "_workers", ()) if by_force else ():
        process.terminate()  # torch would wait 5 s for each one that hangs
    if iterator is not None:
        iterator._shutdown_workers()
