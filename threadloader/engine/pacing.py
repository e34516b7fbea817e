"""Lets fewer workers run where they only fight over the GIL.

Only the time between batches counts. Time spent waiting in next() would mislead: contention
lengthens the training step, and the wait falls to zero.
"""

from dataclasses import dataclass
from enum import Enum

_SPAN_SECONDS = 0.05  # a measurement is at least this long
_CLEAR_GAIN = 0.95  # a slower pace must take less than this share of the best time
_HOPELESS = 1.3  # a trial that is this much slower than the best is cut short
_HOLD_FACTOR = 30  # a decision stands for this many times as long as it took to reach


class Pace(Enum):
    ALL = "all workers"
    ONE = "one worker at a time"
    ON_DEMAND = "one worker, and only while the loop waits"


@dataclass
class _Span:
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
    """Measures ALL, then tries ONE and ON_DEMAND, keeps the fastest for a while, and repeats."""

    def __init__(self, window: int) -> None:
        self.chosen = Pace.ALL
        self._window = window
        self._hold_seconds = 0.0
        self._start_round()

    def _start_round(self) -> None:
        self._times: dict[Pace, float] = {}
        self._round_seconds = 0.0
        self._try(Pace.ALL)

    def _try(self, pace: Pace) -> None:
        self.pace = pace
        self._span = _Span()
        self._trial_seconds = 0.0
        self.unsettle()

    def unsettle(self) -> None:
        """The next window of batches was, or will be, made under other conditions."""
        self._unsettled = self._window

    def observe(self, seconds: float, worker_cpu: float, loop_cpu: float) -> Pace:
        """Takes the time since the last batch and the CPU time spent on it; returns the pace."""
        if self._hold_seconds > 0:
            self._hold_seconds -= seconds
            if self._hold_seconds <= 0:
                self._start_round()
            return self.pace
        self._round_seconds += seconds
        self._trial_seconds += seconds
        span = self._span
        if self._unsettled:
            self._unsettled -= 1
        else:
            span.batches += 1
            span.seconds += seconds
            span.worker_cpu += worker_cpu
            span.loop_cpu += loop_cpu
        if span.batches and span.batches % self._window == 0 and span.seconds >= _SPAN_SECONDS:
            self._times[self.pace] = span.seconds / span.batches
            self._advance()
        elif self._times and self._trial_seconds > self._allowance():
            self._decide()
        return self.pace

    def _allowance(self) -> float:
        return _HOPELESS * (3 * self._window * min(self._times.values()) + _SPAN_SECONDS)

    def _advance(self) -> None:
        if self.pace is Pace.ALL and self._span.could_be_gil_bound():
            self._try(Pace.ONE)
        elif self.pace is Pace.ONE and self._times[Pace.ONE] < _HOPELESS * self._times[Pace.ALL]:
            self._try(Pace.ON_DEMAND)
        else:
            self._decide()

    def _decide(self) -> None:
        best = Pace.ALL
        for pace, seconds in self._times.items():
            if seconds < _CLEAR_GAIN * self._times[best]:
                best = pace
        tried_others = self.pace is not Pace.ALL
        self.chosen = self.pace = best
        if tried_others:
            self._hold_seconds = _HOLD_FACTOR * self._round_seconds
        else:  # watching costs nothing
            self._start_round()
