"""Has workers run on demand where they would only fight over the GIL.

Only the time between batches decides that. Time spent waiting in next() would mislead: contention
lengthens the training step, and the wait falls to zero.
"""

from typing import NamedTuple

from .scheduler import Usage

# Threads that pass the GIL back and forth between tiny native calls block at least this often in
# a second, and use about one core.
_CONTENDED_SLEEPS, _LEAST_CORES, _MOST_CORES = 3000, 0.8, 1.75
_MOST_GIL_FREE = 1 / 3  # of their time. Workers that spend more without the GIL are left alone.
_SPAN_SECONDS = 0.03  # the shortest measurement
_CLEAR_GAIN = 0.9  # on demand, a batch must take less than this share of its time otherwise
_HOLD_FACTOR = 30  # a decision stands for this many times as long as it took to reach


class BatchTimes(NamedTuple):
    """One batch's seconds."""

    busy: float  # on its worker
    at_best: float  # had each sample been as quick as the quickest, which seldom waits for the GIL
    cpu: float
    in_kernel: float
    waited: float  # by the loop


class Pacer:
    """Tries running on demand when threads are seen to contend, and keeps to it if that is faster.

    A measurement covers a whole window of batches, since workers deliver in bursts.
    """

    def __init__(self, window: int) -> None:
        self.window = window
        self.on_demand = False
        self.has_won = False  # whether running on demand proved faster at its latest trial
        self._free_seconds = 0.0  # for a batch, with all workers running
        self._hold_seconds = self._trial_seconds = 0.0
        self._failures = 0
        self.restart()

    def restart(self) -> None:
        """Starts a measurement, so that the time since the last one does not count."""
        self._start, self._batches = Usage.now(), list[BatchTimes]()

    def observe(self, times: BatchTimes, on_demand: bool) -> bool:
        """Takes a batch's times, and whether the pool runs on demand. Returns whether it should."""
        self._batches.append(times)
        if self.on_demand and not on_demand:  # the pool has seen the worker idle
            self._decide(False)
            self.restart()
        elif len(self._batches) % self.window == 0:
            usage = Usage.now().since(self._start)
            if usage.seconds >= _SPAN_SECONDS or self._is_settling:
                self._judge(usage)
                self.restart()
        return self.on_demand

    @property
    def _is_settling(self) -> bool:
        """Whether these batches began before the trial did."""
        return self.on_demand and self._hold_seconds <= 0 and not self._trial_seconds

    def _judge(self, usage: Usage) -> None:
        count, total = len(self._batches), BatchTimes(*map(sum, zip(*self._batches, strict=True)))
        if self._is_settling:
            self._trial_seconds = usage.seconds
        elif self._hold_seconds > 0:
            self._hold_seconds -= usage.seconds
            self.on_demand &= self._hold_seconds > 0 and needs_the_gil(total, total.busy)
        elif self.on_demand:
            self._trial_seconds += usage.seconds
            # One wait is for many batches, so each is charged its own time instead.
            seconds = (usage.seconds - total.waited + total.busy) / count
            is_faster = seconds < _CLEAR_GAIN * self._free_seconds
            self._decide(is_faster and needs_the_gil(total, total.busy))
        else:
            self._free_seconds, self._trial_seconds = usage.seconds / count, 0.0
            blocks_often = usage.sleeps > _CONTENDED_SLEEPS * usage.seconds
            has_one_core = _LEAST_CORES < usage.cpu_seconds / usage.seconds < _MOST_CORES
            at_best = count * min(each.at_best for each in self._batches)
            may_gain = at_best < usage.seconds and needs_the_gil(total, at_best)
            self.on_demand = blocks_often and has_one_core and may_gain
            self.has_won &= self.on_demand

    def _decide(self, on_demand: bool) -> None:
        self.on_demand = self.has_won = on_demand
        self._failures = 0 if on_demand else self._failures + 1
        cost = max(self._trial_seconds, self._free_seconds * self.window)
        self._hold_seconds = _HOLD_FACTOR * cost * max(self._failures, 1)


def needs_the_gil(times: BatchTimes, alone: float) -> bool:
    """Whether a worker that takes `alone` seconds by itself is seldom blocked or in the kernel."""
    alone = max(alone, times.cpu)
    return alone - times.cpu + times.in_kernel < _MOST_GIL_FREE * alone
