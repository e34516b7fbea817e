"""Times the training loop from the loader's side, for the statistics and the pacer."""

from time import perf_counter, thread_time

from ..engine.pacing import Pacer
from ..engine.statistics import Counters


class LoopTimer:
    """Splits an epoch's time into the loop's waiting and the rest. It starts out waiting."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._wait_started = self._wait_ended = perf_counter()
        self._loop_cpu, self._worker_cpu = thread_time(), counters.worker_cpu
        self._interval = 0.0

    def start_wait(self) -> None:
        self._wait_started = perf_counter()

    def end_wait(self) -> None:
        now = perf_counter()
        self._interval, self._wait_ended = now - self._wait_ended, now
        self._counters.seconds += self._interval
        self._counters.waited += now - self._wait_started

    def report_to(self, pacer: Pacer) -> int:
        """Gives the pacer the times since the last report, and returns its pace."""
        loop_before, self._loop_cpu = self._loop_cpu, thread_time()
        workers_before, self._worker_cpu = self._worker_cpu, self._counters.worker_cpu
        worker_cpu, loop_cpu = self._worker_cpu - workers_before, self._loop_cpu - loop_before
        return pacer.observe(self._interval, worker_cpu, loop_cpu)
