"""Times the training loop from the loader's side."""

from time import perf_counter

from ..engine.statistics import Counters


class LoopTimer:
    """Splits an epoch's time into the loop's waiting and the rest. It starts out waiting."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._wait_started = self._wait_ended = perf_counter()

    def start_wait(self) -> None:
        self._wait_started = perf_counter()

    def end_wait(self) -> None:
        now = perf_counter()
        self._counters.seconds += now - self._wait_ended
        self._wait_ended = now
        self._counters.waited += now - self._wait_started
