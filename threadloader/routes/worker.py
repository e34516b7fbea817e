"""One worker's state, which the routes' parts are given."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings

from ..batches.staging import Staging
from ..engine.jobs import Interrupted, Part
from ..engine.ranges import profiled
from ..isolation.current import current
from ..isolation.hazards import add_remedy
from ..isolation.scope import Scope, UserCode
from ..isolation.streams import derive_seed
from .base import Epoch, Loaded, Route

_EMPTY_SCOPE = Scope(UserCode(None, None, None), has_own_thread=False)
_SHORT = reprlib.Repr()
_SHORT.maxlist, _SHORT.maxstring, _SHORT.maxother = 1024, 200, 200


class Worker:
    def __init__(self, number: int, count: int, scope: Scope) -> None:
        self.number = number
        self.count = count
        self.scope = scope
        self.stopping = False
        self.source: Any = None  # what the route reads samples from
        self.failure: BaseException | None = None  # of its start; every later part raises it
        self.failure_raised = False
        self.doing: Callable[[], str] = lambda: "starting"
        self._initialised = False

    @classmethod
    def stand_in(cls) -> "Worker":
        """For parts that run on the training thread and need nothing that a worker owns."""
        return cls(0, 1, _EMPTY_SCOPE)

    @property
    def dataset(self) -> Any:
        return self.scope.code.dataset

    def on_this_thread(self) -> AbstractContextManager[None]:
        return self.scope.entered()

    def activity(self) -> str:
        return self.doing()

    def release(self) -> None:
        self.source = self.failure = None
        self.doing = lambda: "stopping"
        self.scope.release()

    def begin(self, route: Route, epoch: Epoch) -> None:
        """Does what a worker process does at its start, and at that of each later epoch."""
        try:
            with self.explaining():
                if epoch.seeded and route.runs_user_code:
                    self.reseed(epoch, "init", self.number)
                if not self._initialised and epoch.threaded and self.scope.code.worker_init_fn:
                    self.doing = lambda: "in worker_init_fn"
                    self.scope.code.worker_init_fn(self.number)
                self._initialised = True
                route.begin(self)
            self.failure = None
        except BaseException as error:
            self.failure, self.failure_raised = error, False

    def prepare_pipe(self, epoch: Epoch) -> None:
        """For the training thread: torch walks a DataPipe through hooks that are global."""
        if isinstance(self.dataset, IterDataPipe) and epoch.pipe_seed is not None:
            graph_settings.apply_random_seed(
                self.dataset, torch.Generator().manual_seed(epoch.pipe_seed)
            )
        if isinstance(self.dataset, IterDataPipe | MapDataPipe) and not self._initialised:
            shard = self.number * epoch.world_size + epoch.rank
            graph_settings.apply_sharding(self.dataset, self.count * epoch.world_size, shard)

    def reseed(self, epoch: Epoch, *position: int | str) -> None:
        self.scope.restart_randomness(derive_seed(epoch.key, *position))

    def check_stopping(self) -> None:
        if self.stopping:
            raise Interrupted

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Leaves an error its type and traceback, and notes where it happened."""
        try:
            yield
        except Exception as error:
            note = f"Raised in DataLoader worker {self.number}, {self.activity()}."
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
                add_remedy(error, self.scope.handles)
            raise

    def collate(self, samples: Any, loaded: Loaded, staging: Staging | None) -> None:
        """Puts the batch into `loaded`. With `staging`, it shares no memory with the dataset."""
        collate_fn, start = self.scope.code.collate_fn, perf_counter()
        self.doing = lambda: "in collate_fn"
        outer, current.new_storage = current.new_storage, staging.storage if staging else None
        try:
            with profiled("collate"):
                loaded.batch = collate_fn(samples)
                if staging and (collate_fn is not default_collate or staging.needs_keep):
                    loaded.batch = staging.keep(loaded.batch)
        finally:
            current.new_storage = outer
        loaded.seconds["collate"] = perf_counter() - start


def part(run: Callable[..., Any], *arguments: Any, worker: int | None = None) -> Part:
    """A part that calls `run(worker, *arguments)`."""
    return Part(partial(_run_part, run, arguments), worker)


def _run_part(run: Callable[..., Any], arguments: tuple[Any, ...], worker: Worker) -> Any:
    if worker.failure is not None:
        worker.failure_raised = True
        raise worker.failure
    try:
        with worker.explaining():
            return run(worker, *arguments)
    finally:
        worker.doing = _idle  # which lets go of the batch


def _idle() -> str:
    return "between batches"


def shorten(indices: Any) -> str:
    return _SHORT.repr(indices)
