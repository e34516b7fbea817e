"""A worker as the fetchers see it: its copy of the user's code, and what it is doing."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from ..batches.staging import Staging, collate_into
from ..images.rows import Layout, Rows
from ..isolation.gate import Interrupted, IsolationError, Refusal
from ..isolation.scope import Scope
from ..isolation.streams import derive_seed
from .profiling import profiled
from .records import Epoch


class Worker:
    """The counterpart of one of torch's worker processes."""

    def __init__(self, number: int, count: int, scope: Scope, layout: Layout) -> None:
        self.number, self.count, self.scope = number, count, scope
        self._ticket, self.rows = scope.ticket, Rows(layout)
        self._sample_start, self.fastest_sample = -math.inf, math.inf  # seconds, in this batch
        self._stopping = self.failure_raised = self._initialised = False
        self.activity: Callable[[], str] = lambda: "starting"  # for errors and timeouts
        self._failure: BaseException | None = None  # of its start; every later batch raises it
        self._opened: object = None  # from `Fetcher.open`; kept here to be dropped on this thread

    @property
    def dataset(self) -> Any:
        return self.scope.code.dataset

    def on_this_thread(self) -> AbstractContextManager[None]:
        return self.scope.entered()

    def release(self) -> None:
        with self._ticket.ending() if self._ticket else nullcontext():
            self._opened = self._failure = None
            self.rows = Rows({})
            self.activity = lambda: "stopping"
            self.scope.release()

    def stop(self) -> None:
        self._stopping = True
        if self._ticket:
            self._ticket.stop()

    def prepare_pipe(self, epoch: Epoch) -> None:
        """Seeds and shards a DataPipe. For the training thread: torch uses global hooks for it."""
        if not isinstance(epoch.settings.dataset, IterDataPipe | MapDataPipe):
            return
        if isinstance(self.dataset, IterDataPipe) and epoch.pipe_seed is not None:
            generator = torch.Generator().manual_seed(epoch.pipe_seed)
            graph_settings.apply_random_seed(self.dataset, generator)
        if not self._initialised:
            shard = self.number * epoch.world_size + epoch.rank
            graph_settings.apply_sharding(self.dataset, self.count * epoch.world_size, shard)

    def begin(self, epoch: Epoch, opener: Callable[["Worker"], object]) -> None:
        """Starts an epoch: calls worker_init_fn if it is the first, and then `opener`."""
        try:
            self._past_the_gate(self._begin, epoch, opener)
            self._failure = None
        except BaseException as error:
            self._failure, self.failure_raised = error, False

    def _begin(self, epoch: Epoch, opener: Callable[["Worker"], object]) -> None:
        self.scope.start()
        self.reseed(epoch, "init", self.number)
        init = self.scope.code.worker_init_fn
        if init and epoch.settings.threaded and not self._initialised:
            self.activity = lambda: "in worker_init_fn"
            init(self.number)
        if not self._initialised:
            self.scope.prepare_reseeding()
        self._initialised = True
        self._opened = None  # the last epoch's iterator ends before the next one starts
        self._opened = opener(self)

    def run(self, load: Callable[["Worker", Any], object]) -> object:
        """Makes one batch, with what `Fetcher.open` has returned."""
        self.raise_start_failure()
        self._sample_start, self.fastest_sample = -math.inf, math.inf
        try:
            return self._past_the_gate(load, self, self._opened)
        finally:
            self.activity = lambda: "between batches"  # the last one may refer to the batch

    def raise_start_failure(self) -> None:
        if self._failure is not None:
            self.failure_raised = True
            raise self._failure

    def reseed(self, epoch: Epoch, *position: int | str) -> None:
        """With `seed=`, makes the draws that follow depend on `position` alone."""
        if epoch.settings.seeded and self.scope.reseeder:  # it has none if it runs no user code
            self.scope.restart_randomness(derive_seed(epoch.key, *position))

    def between_samples(self) -> None:
        """Ends the batch if the pool has stopped, and waits while the gate is closed."""
        if self._stopping:
            raise Interrupted
        before, self._sample_start = self._sample_start, perf_counter()
        if self._sample_start - before < self.fastest_sample:
            self.fastest_sample = self._sample_start - before
        if self._ticket:
            self._ticket.between_samples()

    def collate(self, samples: Any, staging: Staging | None) -> tuple[Any, float]:
        """Returns the batch, and the seconds that it took. It may empty `samples`."""
        self.activity, start = lambda: "in collate_fn", perf_counter()
        with profiled("collate"):
            if self.rows.may_spare_a_copy:
                batch = collate_into(staging, self.rows.collate, samples, is_default=True)
            else:
                batch = collate_into(staging, self.scope.code.collate_fn, samples)
        return batch, perf_counter() - start

    def note_on(self, error: BaseException) -> None:
        note = f"Raised in DataLoader worker {self.number}, {self.activity()}."
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)

    def _past_the_gate(self, function: Callable[..., object], *arguments: object) -> object:
        """An error keeps its type and traceback, and gains a note."""
        ticket = self._ticket
        try:
            if ticket is None:
                return function(*arguments)
            with ticket:
                result = function(*arguments)
                self.scope.end_batch()
            if ticket.refusal:  # which the dataset has caught
                raise Refusal
            return result
        except (Exception, Refusal) as error:
            if ticket and ticket.refusal:
                refused = IsolationError(ticket.refusal)
                self.note_on(refused)
                raise refused.with_traceback(error.__traceback__) from None
            self.note_on(error)
            raise
