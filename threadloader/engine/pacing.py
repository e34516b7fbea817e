"""Lets fewer workers run where they only fight over the GIL.

A pace is the number of workers that may run at once. Only the time between batches decides it.
Time spent waiting in next() would mislead: contention lengthens the training step, and the wait
falls to zero.
"""

from dataclasses import dataclass

ON_DEMAND = 0  # the pace of one worker that runs only while the training loop waits

_SPAN_SECONDS = 0.05  # the shortest measurement
_CLEAR_GAIN = 0.95  # a slower pace must take less than this share of the best time
_GIVE_UP = 1.3  # a pace that takes this many times the best time ends the search
_HOLD_FACTOR = 30  # a decision stands for this many times as long as it took to reach


@dataclass
class _Measurement:
    batches: int = 0
    seconds: float = 0.0
    worker_cpu: float = 0.0
    loop_cpu: float = 0.0

    def could_be_gil_bound(self) -> bool:
        """About one core is in use, and the workers are a real part of that. Waiting on storage
        uses less, and native code on several workers uses more."""
        workers, loop = self.worker_cpu / self.seconds, self.loop_cpu / self.seconds
        return 0.25 <= workers <= 1.5 and workers + loop >= 0.75


class Pacer:
    """Measures all workers, then halves them until that is clearly worse or none is left. It keeps
    the fastest pace for a while, and starts again."""

    def __init__(self, workers: int, window: int) -> None:
        self.workers = self.chosen = workers
        self.window = window
        self._hold_seconds = 0.0
        self._start_search()

    def _start_search(self) -> None:
        self._times: dict[int, float] = {}
        self._search_seconds = 0.0
        self._try(self.workers)

    def _try(self, pace: int) -> None:
        self.pace = pace
        self._trial, self._measured = _Measurement(), _Measurement()
        self.ignore_next_window()

    def ignore_next_window(self) -> None:
        """Leaves one window of batches unmeasured, since they are made under other conditions."""
        self._to_ignore = self.window

    def observe(self, seconds: float, worker_cpu: float, loop_cpu: float) -> int:
        """Takes the time since the last batch and the CPU time spent on it; returns the pace."""
        if self._hold_seconds > 0:
            self._hold_seconds -= seconds
            if self._hold_seconds <= 0:
                self._start_search()
            return self.pace
        self._search_seconds += seconds
        for span in (self._trial,) if self._to_ignore else (self._trial, self._measured):
            span.batches += 1
            span.seconds += seconds
            span.worker_cpu += worker_cpu
            span.loop_cpu += loop_cpu
        self._to_ignore = max(self._to_ignore - 1, 0)
        span = self._measured
        # Whole windows, since workers deliver in bursts.
        if span.seconds >= _SPAN_SECONDS and span.batches % self.window == 0:
            self._times[self.pace] = span.seconds / span.batches
            if self._should_try_fewer():
                self._try(self.pace // 2)
            else:
                self._decide()
        elif self._times and self._has_fallen_behind():
            self._decide()
        return self.pace

    def _should_try_fewer(self) -> bool:
        if self.pace == self.workers:
            return self._measured.could_be_gil_bound()
        return self.pace != ON_DEMAND and self._times[self.pace] < self._give_up_time()

    def _has_fallen_behind(self) -> bool:
        allowed = (self._trial.batches + self.workers) * self._give_up_time() + _SPAN_SECONDS
        return self._trial.seconds > allowed

    def _give_up_time(self) -> float:
        return _GIVE_UP * min(self._times.values())

    def _decide(self) -> None:
        best = self.workers
        for pace, seconds in self._times.items():
            if seconds < _CLEAR_GAIN * self._times[best]:
                best = pace
        tried_others = self.pace != self.workers
        self.chosen = self.pace = best
        if tried_others:
            self._hold_seconds = _HOLD_FACTOR * self._search_seconds
        else:  # watching costs nothing
            self._start_search()
