"""Times the training loop from the loader's side, for the statistics and the pacer."""

from time import perf_counter, thread_time

from ..engine.jobs import Job
from ..engine.pacing import Pacer
from ..engine.statistics import Tally
from ..routes.base import Loaded


class Meter:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._entered = self._left = perf_counter()
        self._loop_cpu = thread_time()
        self._worker_cpu = self._interval = 0.0

    def enter(self) -> None:
        """The loop has started to wait."""
        self._entered = perf_counter()

    def leave(self) -> None:
        now = perf_counter()
        self._interval = now - self._left
        self._tally.seconds += self._interval
        self._tally.waited += now - self._entered
        self._left = now

    def count(self, job: Job, loaded: Loaded, in_loop: bool) -> None:
        tally = self._tally
        tally.batches += loaded.size > 0
        tally.batches_in_loop += in_loop
        tally.samples += loaded.size
        tally.worker_busy += job.busy_seconds
        tally.worker_cpu += job.cpu_seconds
        for stage, seconds in loaded.seconds.items():
            tally.stages[stage] += seconds
        self._worker_cpu += job.cpu_seconds

    def count_transfer(self, since: float) -> None:
        self._tally.stages["transfer"] += perf_counter() - since

    def consult(self, pacer: Pacer) -> int:
        """Call after `leave`, once for each batch."""
        before, self._loop_cpu = self._loop_cpu, thread_time()
        worker_cpu, self._worker_cpu = self._worker_cpu, 0.0
        return pacer.observe(self._interval, worker_cpu, self._loop_cpu - before)
