"""One epoch's batches: from the order, through the workers, to the training thread."""

import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from ..engine.jobs import Job, Part
from ..engine.ranges import profiled
from ..engine.window import Window
from ..routes.base import Epoch, Loaded, Request, Route, Work
from ..routes.worker import Worker
from .crew import Crew
from .meter import Meter
from .order import Order
from .skipping import Skipper

END: Any = object()


class _BatchJob(Job):
    def __init__(self, request: Request, work: Work) -> None:
        super().__init__(work.parts)
        self.request = request
        self.finish = work.finish
        self.is_tiny = work.is_tiny
        if work.is_tiny:
            self.run_here(Worker.stand_in())
        self.loaded: Loaded | None = None
        self.receive: Callable[[], Any] | None = None


def _raise(error: BaseException, results: Any) -> Loaded:
    raise error


class Feed:
    def __init__(
        self,
        loader: Any,
        epoch: Epoch,
        route: Route,
        order: Order,
        crew: Crew,
        meter: Meter,
        skipper: Skipper,
    ) -> None:
        self._epoch, self._route, self._order = epoch, route, order
        self._crew, self._meter, self._skipper = crew, meter, skipper
        self._started = self._sampler_failed = False
        self._unmarked: list[int] = []  # batches that raised
        self._taken = 0
        self._starts = [
            Job([Part(partial(Worker.begin, route=route, epoch=epoch), worker.number)])
            for worker in crew.workers
        ]
        size = (loader.prefetch_factor or 0) * len(crew.workers) if epoch.threaded else 0
        self._window = Window[_BatchJob](
            crew.pool,
            # Without a cycle, which would keep the batches of an abandoned epoch in memory.
            partial(Feed._make_job, weakref.proxy(self)),
            size,
            loader.in_order,
            loader.timeout,
            order.position.next_worker,
        )

    def start(self) -> None:
        if self._crew.watch:
            self._crew.watch.start()
        for worker in self._crew.workers:
            worker.prepare_pipe(self._epoch)
        for job in self._starts:
            self._crew.pool.submit(job)
        if not self._epoch.threaded:
            self._raise_start_failure()
        self._window.fill()
        self._started = True

    def next(self) -> Any:
        """The next batch, or END."""
        while job := self._wait():
            self._window.remove(job)
            self._taken += 1
            self._window.fill()
            if self._settle(job).has_batch:
                return self._hand_over(job)
        self._end()
        return END

    def is_empty(self) -> bool:
        """Whether a resumed epoch has no batch left."""
        if not (self._order.position.streams or self._epoch.skips):
            return not (len(self._window) or self._order.has_more())
        while job := self._wait():
            try:
                if job.error is not None or self._loaded(job).has_batch:
                    return False
            except Exception:  # it is raised again when that batch is due
                return False
            self._window.remove(job)
            self._settle(job)
            self._window.fill()
        return True

    def drain(self) -> None:
        """Persistent workers finish what they were given, as torch's do: it moves their streams."""
        self._window.drain()

    def _wait(self) -> _BatchJob | None:
        with profiled("wait"):
            return self._window.next()

    def _make_job_or_raise(self, worker: int) -> _BatchJob | None:
        taken = self._order.next()
        if taken is None:
            return None
        request = Request(*taken, worker)
        try:
            return _BatchJob(request, self._route.work(request))
        except Exception as error:  # raised when its batch is due
            return _BatchJob(request, Work([], partial(_raise, error)))

    def _make_job(self, worker: int) -> _BatchJob | None:
        """The sampler's error waits its turn, so that the batches before it are not lost."""
        if self._sampler_failed:
            return None
        try:
            return self._make_job_or_raise(worker)
        except Exception as error:
            if not self._started and not len(self._window):
                raise  # from iter(loader), as torch's would
            self._sampler_failed = True
            return _BatchJob(Request(-1, None, worker), Work([], partial(_raise, error)))

    def _loaded(self, job: _BatchJob) -> Loaded:
        if job.error is not None:
            raise job.error
        if job.loaded is None:
            job.loaded = job.finish(job.results)
        return job.loaded

    def _settle(self, job: _BatchJob) -> Loaded:
        """Counts the job as delivered. One that raises counts only once the loop has gone on, so
        that a run resumed after the error meets that batch again."""
        request, position = job.request, self._order.position
        if request.number >= 0:
            self._unmarked.append(request.number)
        loaded = self._loaded(job)
        self._skipper.review(loaded)
        while self._unmarked:
            self._order.mark_delivered(self._unmarked.pop())
        if loaded.stream_state is not None:
            before = position.streams[request.worker]
            start = {name: value for name, value in before.items() if name.startswith("first_")}
            position.streams[request.worker] = start | loaded.stream_state
            position.next_worker = (request.worker + 1) % len(position.streams)
        if loaded.stream_ended:
            self._window.retire(request.worker)
        self._meter.count(job, loaded, job.is_tiny)
        if self._crew.watch and self._taken.bit_count() == 1:  # ever more rarely
            self._crew.watch.check()
        return loaded

    def _hand_over(self, job: _BatchJob) -> Any:
        delivery, start = self._epoch.delivery, perf_counter()
        with profiled("transfer"):
            batch = (job.receive or delivery.send(self._loaded(job).batch))()
            if delivery.sends_ahead and (following := self._window.ready()):
                self._send_early(following)
        self._meter.count_transfer(start)
        return batch

    def _send_early(self, job: _BatchJob) -> None:
        try:
            if job.receive is None and self._loaded(job).size:
                job.receive = self._epoch.delivery.send(self._loaded(job).batch)
        except Exception:  # it is raised again when that batch is due
            return

    def _end(self) -> None:
        for job in self._starts:
            self._window.finish(job)
        if self._crew.watch:
            self._crew.watch.check()
        self._skipper.end_epoch()
        self._raise_start_failure()

    def _raise_start_failure(self) -> None:
        for worker in self._crew.workers:
            if worker.failure is not None and not worker.failure_raised:
                worker.failure_raised = True
                raise worker.failure
