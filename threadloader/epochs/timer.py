"""Times the training loop from the loader's side, for the statistics and the pacer."""

from time import perf_counter, thread_time

from ..engine.pacing import NATIVE_SHARE, ON_DEMAND, Pacer
from ..engine.scheduler import Usage
from ..engine.statistics import Counters


class LoopTimer:
    """Splits an epoch's time into the loop's waiting and the rest. It starts out waiting."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._wait_started = self._wait_ended = perf_counter()
        self.restart_reports()

    def restart_reports(self) -> None:
        """Leaves what has happened so far out of the next report."""
        self._usage, self._loop_cpu = Usage.now(), thread_time()
        self._workers, self._waited = self._counters.workers, self._counters.waited

    def start_wait(self) -> None:
        self._wait_started = perf_counter()

    def end_wait(self) -> None:
        now = perf_counter()
        self._counters.seconds += now - self._wait_ended
        self._wait_ended = now
        self._counters.waited += now - self._wait_started

    def report_to(self, pacer: Pacer) -> int:
        """Gives the pacer the times since the last report, and returns its pace."""
        usage, loop_cpu, workers, waited = self._usage, self._loop_cpu, self._workers, self._waited
        self.restart_reports()
        if self._counters.kernel_seconds > NATIVE_SHARE * self._workers.busy:
            return pacer.lift()
        usage, waited = self._usage.since(usage), self._waited - waited
        if pacer.pace == ON_DEMAND:  # one wait is for many batches, so each is charged its own time
            excess = waited - (self._workers.busy - workers.busy)
            usage = usage._replace(seconds=usage.seconds - excess)
        worker_cpu = self._workers.cpu - workers.cpu
        return pacer.observe(usage, worker_cpu, self._loop_cpu - loop_cpu, waited)
