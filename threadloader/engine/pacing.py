"""Lets fewer workers run where they only fight over the GIL.

A pace is the number of workers that may run at once. Only the time between batches decides it.
Time spent waiting in next() would mislead: contention lengthens the training step, and the wait
falls to zero.
"""

from dataclasses import dataclass

from .scheduler import Usage

ON_DEMAND = 0  # the pace of one worker that runs only while the training loop waits

PROBE_PACE, PROBE_SECONDS = 2, 0.025  # how a loader's first epoch starts

# Workers that spend this share of their time in the kernel gain from one another. Trying fewer
# would cost them speed, and on a busy machine it could even seem to help.
NATIVE_SHARE = 1 / 3

# Threads that pass the GIL back and forth between tiny native calls block at least this often in
# a second. Those that decode photos block a few hundred times.
_CONTENDED_SLEEPS = 3000
_CONTENDED_SECONDS = 0.01  # for how long that must last
_MOST_ALARMS = 3  # contention may be the lesser evil, so it cannot go on forcing searches
_WORTH_CONTENTION = 0.8  # all workers take less than this share of ON_DEMAND's time
_IDLE_CORES = 0.4  # a process that uses less while the loop waits is waiting on storage

_SPAN_SECONDS = 0.05  # the shortest measurement
_SPAN_BATCHES = 8  # for each worker that may run, and at most a window
_CLEAR_GAIN = 0.95  # a slower pace must take less than this share of the best time
# A pace that takes this many times the best time ends the search. Going down it is worth more
# patience, since contention may persist until the last step.
_GIVE_UP_DESCENDING, _GIVE_UP_CLIMBING = 1.3, 1.15
_HOLD_FACTOR = 30  # a decision stands for this many times as long as it took to reach


@dataclass
class _Measurement:
    batches: int = 0
    seconds: float = 0.0
    worker_cpu: float = 0.0
    loop_cpu: float = 0.0

    def could_be_gil_bound(self) -> bool:
        """Whether about one core is in use, with the workers a real part of that.

        Waiting on storage uses less, and native code on several workers uses more.
        """
        workers, loop = self.worker_cpu / self.seconds, self.loop_cpu / self.seconds
        return 0.25 <= workers <= 1.5 and workers + loop >= 0.75


def _shows_contention(usage: Usage) -> bool:
    """Whether threads block all the time and yet do not fill two cores."""
    blocks_often = usage.sleeps > _CONTENDED_SLEEPS * usage.seconds
    return blocks_often and usage.cpu_seconds < 1.75 * usage.seconds


class Pacer:
    """Searches for the pace, the number of workers that may run at once, that is fastest.

    It measures one pace after another until one is clearly worse, keeps the fastest for a while,
    and starts again.

    A search descends from all workers by halves. Once the threads are seen to contend, it climbs
    from ON_DEMAND instead, and so spends only a few batches at a pace that is too high.
    """

    def __init__(self, workers: int, window: int) -> None:
        self.workers = self.chosen = workers
        self.window = window
        self._hold_seconds = 0.0
        self.wants_probe = workers >= PROBE_PACE
        self._alarms_left = _MOST_ALARMS
        self._contended_seconds = 0.0
        self._climbs = False
        self._start_search()

    def probed(self, usage: Usage) -> None:
        """Takes the process's usage at PROBE_PACE, measured while the training thread slept."""
        self.wants_probe = False
        if usage.seconds < _CONTENDED_SECONDS:  # starting threads blocks often too
            return
        if usage.cpu_seconds < _IDLE_CORES * usage.seconds:  # many such workers also block often
            self._alarms_left = 0
        elif _shows_contention(usage):
            self._climb(_SPAN_BATCHES)

    def lift(self) -> int:
        """Lets all workers run, and returns that pace."""
        self._climbs, self.chosen, self._hold_seconds = False, self.workers, 0.0
        self._start_search()
        return self.pace

    def _climb(self, begun: int) -> None:
        """Starts a search from ON_DEMAND. Up to `begun` batches have begun at the present pace."""
        self._alarms_left -= 1
        self._hold_seconds = self._contended_seconds = 0.0
        self._climbs, self.chosen = True, ON_DEMAND
        self._start_search(begun)

    def _start_search(self, begun: int = _SPAN_BATCHES) -> None:
        self._times: dict[int, float] = {}
        self._search_seconds = 0.0
        if self._climbs:
            self._try(ON_DEMAND, min(self.window, begun))
        else:
            self._try(self.workers, self.window)

    def _try(self, pace: int, unmeasured: int) -> None:
        """Starts to measure a pace. The first `unmeasured` batches began at another, and do not
        count.
        """
        self.pace, self._to_ignore = pace, unmeasured
        self._trial, self._measured = _Measurement(), _Measurement()

    def observe(self, usage: Usage, worker_cpu: float, loop_cpu: float, waited: float) -> int:
        """Takes what has passed since the last batch, and returns the pace.

        That is the process's usage, the CPU time spent on the batch, and the loop's wait for it.
        """
        is_idle = waited >= _SPAN_SECONDS and usage.cpu_seconds < _IDLE_CORES * waited
        if self._is_climbing and is_idle:  # on slow storage a climb would take long
            self.lift()
        elif self._raises_alarm(usage):
            self._climb(self.window)
        elif self._hold_seconds <= 0:
            self._measure(usage.seconds, worker_cpu, loop_cpu)
        else:
            self._hold_seconds -= usage.seconds
            if self._hold_seconds <= 0:
                self._start_search()
        return self.pace

    @property
    def _is_climbing(self) -> bool:
        return self._climbs and self._hold_seconds <= 0

    def _raises_alarm(self, usage: Usage) -> bool:
        """Whether contention has appeared, which starts a search.

        Contention can begin at any time, since threads that share one core have none.
        """
        if self._is_climbing or self.pace == ON_DEMAND or self._alarms_left <= 0:
            return False
        contended = _shows_contention(usage)
        self._contended_seconds = self._contended_seconds + usage.seconds if contended else 0.0
        return self._contended_seconds >= _CONTENDED_SECONDS

    def _measure(self, seconds: float, worker_cpu: float, loop_cpu: float) -> None:
        self._search_seconds += seconds
        for span in (self._trial,) if self._to_ignore else (self._trial, self._measured):
            span.batches += 1
            span.seconds += seconds
            span.worker_cpu += worker_cpu
            span.loop_cpu += loop_cpu
        self._to_ignore = max(self._to_ignore - 1, 0)
        span, burst = self._measured, min(self.window, _SPAN_BATCHES * max(self.pace, 1))
        # Workers deliver in bursts, so only whole ones count.
        if span.seconds >= _SPAN_SECONDS and span.batches % burst == 0:
            self._times[self.pace] = span.seconds / span.batches
            self._go_on()
        elif self._times and self._has_fallen_behind():
            self._decide()

    def _go_on(self) -> None:
        """Moves the search to the next pace, or ends it."""
        is_close = self._times[self.pace] < self._give_up_time()
        if self._climbs:
            # One worker is about as fast as ON_DEMAND, so noise must not hide the gain of two.
            if (is_close or self.pace == 1) and self.pace < self.workers:
                more = min(max(2 * self.pace, 1), self.workers)
                return self._try(more, more)
        elif self.pace == self.workers:
            if self._measured.could_be_gil_bound():
                return self._try(self.pace // 2, self.window)
        elif is_close and self.pace != ON_DEMAND:
            return self._try(self.pace // 2, self.window)
        self._decide()

    def _has_fallen_behind(self) -> bool:
        """Whether this pace is already clearly slower, allowing for partly made batches."""
        under_way, noise = (self.pace, 0.0) if self._climbs else (self.workers, _SPAN_SECONDS)
        allowed = (self._trial.batches + under_way) * self._give_up_time() + noise
        return self._trial.seconds > allowed

    def _give_up_time(self) -> float:
        factor = _GIVE_UP_CLIMBING if self._climbs else _GIVE_UP_DESCENDING
        return factor * min(self._times.values())

    def _decide(self) -> None:
        best = max(self._times)
        for pace in sorted(self._times, reverse=True):
            if self._times[pace] < _CLEAR_GAIN * self._times[best]:
                best = pace
        tried_others = self._climbs or self.pace != self.workers
        is_worth_it = self._times[best] < _WORTH_CONTENTION * self._times.get(ON_DEMAND, 0)
        if is_worth_it and best == self.workers:
            self._alarms_left = 0
        self.chosen = self.pace = best
        self._climbs &= best < self.workers
        if tried_others:
            self._hold_seconds = _HOLD_FACTOR * self._search_seconds
        else:  # watching costs nothing
            self._start_search()
