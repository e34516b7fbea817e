"""One epoch's batches: from the order, through the workers, to the training thread."""

import logging
import math
import warnings
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from time import perf_counter
from typing import Any

import torch

from ..fetch.base import Fetcher
from ..fetch.profiling import profiled
from ..fetch.records import Loaded, Request
from ..fetch.worker import Worker
from ..images.local import HITS
from ..isolation.gate import IsolationError, TurnsWarning
from ..isolation.library_patches import run_deferred_finalisers
from ..order.order import Order
from .jobs import Job
from .pacing import BatchTimes, Pacer, needs_the_gil
from .skipping import SkipTracker
from .statistics import Counters
from .workers import WorkerGroup

LONG_WAIT_SECONDS = 60.0
END: Any = object()
_NO_BATCH = -1  # the number of the request that stands for the sampler's own error

_log = logging.getLogger("threadloader")


class _BatchJob(Job):
    """The job for one batch. With `error` it has no work, and raises that when it is due."""

    def __init__(self, request: Request, call: Any = None, error: Exception | None = None) -> None:
        super().__init__(call, request.worker)
        self.request, self.error, self.ran_inline = request, error, False
        self.receive: Callable[[], Any] | None = None  # set if its copy to the device has started

    def loaded(self) -> Loaded:
        if self.error is not None:
            raise self.error
        return self.result


def _run_inline(load: Callable[[Worker, Any], Loaded], worker: Worker) -> Loaded:
    try:
        return load(worker, None)
    except Exception as error:
        worker.note_on(error)
        raise


class Prefetcher:
    """Keeps the workers supplied with jobs, and delivers their batches. For the training thread."""

    def __init__(
        self, fetcher: Fetcher, order: Order, group: WorkerGroup, counters: Counters
    ) -> None:
        self._fetcher, self._order, self._group, self._counters = fetcher, order, group, counters
        self._settings, self._delivery = fetcher.settings, fetcher.epoch.delivery
        self._skips = SkipTracker(counters.skipped, order.resumed_midway)
        self._started = self._sampler_failed = False
        self._uncommitted: list[int] = []  # batches that raised
        self._was_refused = False
        self._starts = [Job(fetcher.begin, worker.number) for worker in group.workers]
        self._depth = fetcher.settings.prefetch_per_worker * len(group.workers)
        self._jobs: deque[_BatchJob] = deque()  # submitted, and not yet delivered
        self._rota = deque(range(len(group.workers)))  # the workers, from the next job's on
        self._rota.rotate(-order.position.next_worker)
        self._has_logged_a_wait = False

    def start(self, pacer: Pacer | None) -> None:
        """Starts the epoch on each worker, and submits the first jobs."""
        if self._is_in_inference_mode():
            with torch.inference_mode(False), torch.no_grad():
                return self.start(pacer)
        pool = self._group.pool
        self._pacer = pacer
        if pacer:
            pacer.restart()
            pool.set_on_demand(pacer.on_demand)
        for worker in self._group.workers:
            worker.prepare_pipe(self._fetcher.epoch)
        for job in self._starts:
            pool.submit(job)
        if not self._settings.threaded:
            self._raise_start_failure()
        self._fill(self._depth)
        self._started = True

    def next(self) -> Any:
        """Returns the next batch, or END."""
        if self._is_in_inference_mode():
            with torch.inference_mode(False), torch.no_grad():
                return self.next()
        if self._was_refused:
            return END
        run_deferred_finalisers()
        try:
            while job := self._wait():
                self._jobs.remove(job)
                self._fill(self._depth)
                if self._commit(job).has_batch:
                    return self._deliver(job)
            self._end()
        except IsolationError:
            self._was_refused = True
            raise
        return END

    def _note_turns(self) -> None:
        cause, counters = self._group.crew.turns, self._counters
        if cause and not counters.turns:
            counters.turns = cause
            warnings.warn(f"Workers take turns, since {cause}.", TurnsWarning, stacklevel=2)

    def is_empty(self) -> bool:
        """Whether a resumed epoch has no batch left."""
        if not (self._order.position.streams or self._settings.on_error == "skip"):
            return not (len(self._jobs) or self._order.has_more())
        while job := self._wait():
            try:
                if job.error is not None or job.loaded().has_batch:
                    return False
            except Exception:  # it is raised again when that batch is due
                return False
            self._jobs.remove(job)
            self._commit(job)
            self._fill(self._depth)
        return True

    def confirm_start(self) -> None:
        """Waits until every worker has started the epoch, and raises if one could not."""
        for job, worker in zip(self._starts, self._group.workers, strict=True):
            self._finish(job)
            worker.raise_start_failure()

    def drain(self) -> None:
        """Lets persistent workers finish their jobs, as torch's do: it moves their generators."""
        while self._jobs:
            self._finish(self._jobs[0])
            self._jobs.popleft()

    def _is_in_inference_mode(self) -> bool:
        """Whether the loop is in inference mode, which jobs for later batches must leave."""
        return torch.is_inference_mode_enabled() and self._settings.threaded

    def _fill(self, depth: int) -> None:
        """Submits jobs until `depth` are under way, or the epoch has no more."""
        while len(self._jobs) < depth and self._rota:
            if not self._settings.in_order:
                self._pass_over_busy_workers()
            if (job := self._make_job(self._rota[0])) is None:
                return
            self._rota.rotate(-1)
            self._group.pool.submit(job)
            self._jobs.append(job)

    def _pass_over_busy_workers(self) -> None:
        loads = Counter(job.worker for job in self._jobs)
        least = min(loads[worker] for worker in self._rota)
        while loads[self._rota[0]] > least:
            self._rota.rotate(-1)

    def _make_job(self, worker: int) -> _BatchJob | None:
        """Turns the next indices into a job. An error waits its turn, so no batch is lost to it."""
        try:
            taken = None if self._sampler_failed else self._order.next()
        except Exception as error:
            if not self._started and not len(self._jobs):
                raise  # from iter(loader), as torch's would
            self._sampler_failed = True
            return _BatchJob(Request(_NO_BATCH, None, worker), error=error)
        if taken is None:
            return None
        request = Request(*taken, worker, self._order.place_of(taken[0]))
        try:
            load, runs_inline = self._fetcher.work(request)
        except Exception as error:
            return _BatchJob(request, error=error)
        if not runs_inline:
            return _BatchJob(request, methodcaller("run", load))
        job = _BatchJob(request, partial(_run_inline, load))
        job.run_here(self._group.workers[worker])
        job.ran_inline = True
        return job

    def _ready(self) -> _BatchJob | None:
        """The job to deliver next, if it has finished."""
        for job in self._jobs:
            if job.is_done:
                return job
            if self._settings.in_order:
                break
        return None

    def _wait(self) -> _BatchJob | None:
        """Waits for the job to deliver next. None if there is no more."""
        start = perf_counter()
        with profiled("wait"):
            self._fill(1)  # without workers, this is where a batch is made
            if self._jobs:
                self._wait_until(self._ready, self._jobs[0])
        self._waited = perf_counter() - start
        return self._ready()

    def _finish(self, job: Job) -> None:
        self._wait_until(lambda: job.is_done, job)

    def _wait_until(self, ready: Callable[[], object], culprit: Job) -> None:
        pool, timeout = self._group.pool, self._settings.timeout
        if timeout:
            if not pool.wait(ready, timeout):
                report = pool.report(culprit)
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds. {report}")
        elif not pool.wait(ready, None if self._has_logged_a_wait else LONG_WAIT_SECONDS):
            self._has_logged_a_wait = True
            message = "Still waiting for a batch after %g seconds. %s"
            _log.warning(message, LONG_WAIT_SECONDS, pool.report(culprit))
            pool.wait(ready, None)

    def _commit(self, job: _BatchJob) -> Loaded:
        """Records the job in the position and the statistics. One that raises is recorded only
        once the loop has gone on, so that a run resumed after the error meets that batch again."""
        request, counters = job.request, self._counters
        if request.number != _NO_BATCH:
            self._uncommitted.append(request.number)
        self._note_turns()
        loaded = job.loaded()
        self._group.require_unedited()
        self._skips.record(loaded)
        self._order.record(request.indices, loaded.has_batch, [x.offset for x in loaded.failures])
        while self._uncommitted:
            self._order.mark_delivered(self._uncommitted.pop())
        if loaded.stream_state is not None:
            self._order.position.advance_stream(request.worker, loaded.stream_state)
        if loaded.stream_ended and request.worker in self._rota:
            self._rota.remove(request.worker)
        counters.add_batch(job, loaded.size, loaded.seconds, job.ran_inline)
        counters.images.update(loaded.images)
        counters.cache_hits += loaded.images[HITS]
        if self._pacer and not job.ran_inline:
            pool, (busy, cpu, _, _) = self._group.pool, job.times
            at_best = min(busy, loaded.fastest_sample * loaded.size)
            times = BatchTimes(busy, at_best, cpu, loaded.kernel_seconds, self._waited)
            alone = at_best if math.isfinite(loaded.fastest_sample) else cpu
            counters.gil_batches += 1 if needs_the_gil(times, alone) else -1
            pool.set_on_demand(self._pacer.observe(times, pool.on_demand))
        return loaded

    def _deliver(self, job: _BatchJob) -> Any:
        """Returns the batch on its device, and starts to copy the next one if that is ready."""
        start = perf_counter()
        with profiled("transfer"):
            batch = (job.receive or self._delivery.send(job.loaded().batch))()
            if self._delivery.sends_ahead and (following := self._ready()):
                with suppress(Exception):  # it is raised again when that batch is due
                    if following.receive is None and following.loaded().size:
                        following.receive = self._delivery.send(following.loaded().batch)
        self._counters.stages["transfer"] += perf_counter() - start
        return batch

    def _end(self) -> None:
        for job in self._starts:
            self._finish(job)
        self._skips.end_epoch()
        self._raise_start_failure()

    def _raise_start_failure(self) -> None:
        for worker in self._group.workers:
            if not worker.failure_raised:
                worker.raise_start_failure()
