"""The thread pool. It holds no reference to its owner, so dropping that can stop the threads.

Ctrl-C can cut the training thread's code short after any call. So that thread uses only locks and
queues written in C, whose operations happen whole or not at all, and every wait repeats whatever
an interrupted call may have left undone. threading.Condition and Thread.start are not safe there.
"""

import atexit
import math
import os
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from time import monotonic, process_time

from ..interrupts import SafeLock, run_uninterrupted
from ..isolation.gate import Crew, Interrupted
from ..isolation.stacks import stack_of
from ..patching import When, activate, patch
from . import shutdown
from .jobs import Job, Worker

# How long idle threads stay after an error. A caller that carries on gets the same threads,
# which matters to a sqlite connection; one that gives up is not left with them.
_LINGER_SECONDS = 0.5
_SLICE_SECONDS = 0.2
# On demand, a wait goes on for this long while there is work. Changing threads for every small
# batch would cost a fifth of the time, in wake-ups and cold caches.
_BURST_SECONDS = 0.025
# It ends when the process has left this share of a core idle for so long, since the worker is then
# waiting for storage or for another worker. One that spins instead is given more time.
_IDLE_SHARE, _IDLE_SECONDS, _STALL_SECONDS = 0.5, 0.01, 1.0
_ABSENCE_SECONDS = 0.25  # after which a loop that asks for no batch gets its prefetching back

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Pool:
    """One thread per worker, which runs its jobs in the order in which they were submitted.

    While `on_demand` holds, only one job runs at a time, and only while the loop waits.
    """

    def __init__(self, workers: Sequence[Worker], crew: Crew | None = None) -> None:
        self.workers, self.crew = workers, crew or Crew()
        self.stopped = self._joined = self.on_demand = False
        self._pid = os.getpid()
        # Reentrant, since the garbage collector may call stop() on a thread that holds it.
        self._lock = SafeLock()
        # An item in one of these tells its thread to look at the pool's state again.
        self._progress: SimpleQueue[object] = SimpleQueue()
        self._wakeups: list[SimpleQueue[object]] = [SimpleQueue() for _ in workers]
        self._owner: list[weakref.ref[object]] = []
        self._own: list[deque[tuple[int, Job]]] = [deque() for _ in workers]
        self._numbers = count()  # of the jobs, in the order of their submission
        self._threads: dict[int, threading.Thread] = {}  # each worker's latest
        self._serving: set[int] = set()  # the workers whose thread will look for more work
        self._idle: set[int] = set()  # those that sleep, and have not been woken yet
        self._running: dict[int, Job] = {}
        self._awaited: Callable[[], object] | None = None
        self._burst_end = 0.0
        self._last_worker = 0
        self._last_demand = monotonic()
        self._winding_down = False

    @property
    def is_forked_copy(self) -> bool:
        """Whether this is a forked child's copy, which has none of the threads."""
        return self._pid != os.getpid()

    def close_with(self, owner: object) -> None:
        """Closes the pool when `owner` is collected."""
        weakref.finalize(owner, self.close).atexit = False  # `_stop_all` is more thorough
        # Ctrl-C can abort that finalizer, but not these callbacks, which run no Python.
        self._owner = [weakref.ref(owner, wakeup.put) for wakeup in self._wakeups]

    def submit(self, job: Job) -> None:
        self._require_usable()
        if job.is_done:
            return
        self._start_threads()
        with self._lock:
            self._own[job.worker].append((next(self._numbers), job))
            self._wake()

    def wait(self, ready: Callable[[], object], seconds: float | None) -> bool:
        """Waits for `ready()`, which is tried whenever a job ends. False if the time ran out."""
        self._require_usable()
        self._note_demand()
        if ready():
            return True
        try:
            self._burst_end = monotonic() + _BURST_SECONDS
            self._awaited = ready
            self._start_threads()
            with self.crew.awaited():
                in_time = self._wait_for(ready, math.inf if seconds is None else seconds)
                self.crew.is_overdue = not in_time
        finally:
            self._last_demand = monotonic()
            self._awaited = None
        self._require_usable()
        return in_time

    def _note_demand(self) -> None:
        was_absent, self._last_demand = self._loop_is_absent(), monotonic()
        if was_absent and self.on_demand:
            self._wake_all()  # to watch for the next absence

    def _loop_is_absent(self) -> bool:
        return self._awaited is None and monotonic() - self._last_demand > _ABSENCE_SECONDS

    def _runs_on_demand(self) -> bool:
        return self.on_demand and not self._loop_is_absent()

    def _wait_for(self, ready: Callable[[], object], limit: float) -> bool:
        start = monotonic()
        waited, looked, cpu = 0.0, 0.0, process_time() if self.on_demand else 0.0
        while True:
            with self._lock:
                if self.stopped or self._wait_is_over():
                    return True
                if waited >= limit:
                    return bool(ready())
                if self.on_demand and waited - looked >= _IDLE_SECONDS:
                    used, cpu = process_time() - cpu, process_time()
                    is_busy = used > _IDLE_SHARE * (waited - looked)
                    self.on_demand = is_busy and waited < min(_STALL_SECONDS, limit / 2)
                    looked = waited
                self._wake()
            # In slices, also since Python misses a Ctrl-C that comes just as a wait begins.
            self.crew.raise_failure()
            seconds = _IDLE_SECONDS if self.on_demand else _SLICE_SECONDS
            _sleep_on(self._progress, min(seconds, limit - waited))
            waited = monotonic() - start

    def _wait_is_over(self) -> bool:
        if (awaited := self._awaited) is None or not awaited():
            return False
        if not self.on_demand or monotonic() >= self._burst_end:
            return True
        return not (self._running or any(self._own))

    def set_on_demand(self, on_demand: bool) -> None:
        if on_demand != self.on_demand:
            with self._lock:
                self.on_demand, self._last_demand = on_demand, monotonic()
                self._wake_all()  # to start, or to watch for an absence

    def end_threads_when_idle(self) -> None:
        """Lets the threads end once they are idle. More work starts them again."""
        if not (self.stopped or self.is_forked_copy):
            with self._lock:
                self._wake_all()
                self._winding_down = True

    def stop(self) -> None:
        """Drops the waiting work and tells the threads to end, without waiting for them."""
        if self.stopped or self.is_forked_copy:
            return
        with self._lock:
            if self.stopped:
                return
            self._wake_all()  # first, so that no thread sleeps on in a pool that counts as stopped
            self._progress.put(None)
            self.stopped = True
            for worker in self.workers:
                worker.stop()
            threadless = [w for number, w in enumerate(self.workers) if number not in self._serving]
        for worker in threadless:
            worker.release()

    def close(self) -> None:
        """Stops the pool, and waits briefly for its threads."""
        if not (self._joined or self.is_forked_copy):
            self.stop()
            shutdown.join(self.threads())
            self._joined = True

    def threads(self) -> list[threading.Thread]:
        return list(self._threads.values())

    def busy_threads(self) -> list[threading.Thread]:
        threads = self._threads.copy()
        return [threads[number] for number in self._running.copy() if number in threads]

    def report(self, job: Job) -> str:
        """Says what the workers that hold up `job` are doing, with their stacks."""
        running, threads = self._running.copy(), self._threads.copy()
        culprits = [job.worker] if job.worker in running and not self.crew.turns else list(running)
        lines = []
        for number in sorted(culprits):
            frames = reversed(stack_of(threads[number]))
            stack = "".join(traceback.StackSummary.extract(frames).format())
            lines.append(f"Worker {number} is {self.workers[number].activity()}:\n{stack}")
        return "".join(lines)

    def _require_usable(self) -> None:
        if self.is_forked_copy:
            raise RuntimeError("an epoch cannot go on in a forked process; call iter(loader) there")
        if self.stopped:
            raise RuntimeError("the loader was closed during this epoch")

    def _start_threads(self) -> None:
        with self._lock:
            self._winding_down = False
        if len(self._serving) < len(self.workers):
            run_uninterrupted(self._start_missing_threads)

    def _start_missing_threads(self) -> None:
        activate(When.THREADS)
        _pools.add(self)
        with self._lock:
            for number in range(len(self.workers)):
                if number not in self._serving and not self.stopped:
                    name = f"threadloader-{number}"
                    thread = threading.Thread(None, self._serve, name, [number], daemon=True)
                    thread.start()
                    self._threads[number] = thread
                    self._serving.add(number)

    def _wake(self) -> None:
        for number in self._candidates():
            if number in self._idle and self._own[number]:
                self._wakeups[number].put(None)
                self._idle.discard(number)

    def _wake_all(self) -> None:
        for wakeup in self._wakeups:
            wakeup.put(None)

    def _candidates(self) -> Sequence[int]:
        """Returns the workers that may start a job now."""
        if not self._runs_on_demand():
            return range(len(self.workers))
        if self._running or (awaited := self._awaited) is None or self._wait_is_over():
            return ()
        if awaited() and self._own[self._last_worker]:
            return [self._last_worker]  # which is awake
        heads = [(own[0][0], number) for number, own in enumerate(self._own) if own]
        return [min(heads)[1]] if heads else ()

    def _serve(self, number: int) -> None:
        worker = self.workers[number]
        with suppress(Interrupted), worker.on_this_thread():
            while self._run_next(number):
                pass
            if self.stopped:
                self._own[number].clear()
                worker.release()

    def _run_next(self, number: int) -> bool:
        if (job := self._claim(number)) is None:
            return False
        job.run(self.workers[number], BaseException)
        with self._lock:
            del self._running[number]
            job.is_done, self._last_worker = True, number
            del job  # were this the batch's last holder, freeing it later could call the device
            if self._wait_is_over():
                self._progress.put(None)
            if self.on_demand:
                self._wake()
        return True

    def _claim(self, number: int) -> Job | None:
        """Waits for a job. None tells the thread to end."""
        woken = True
        while True:
            if self._owner and self._owner[number]() is None:
                self.stop()
            with self._lock:
                self._idle.discard(number)
                watches = self._runs_on_demand()  # for the loop's absence
                queue = self._own[number]
                if not self.stopped and queue and number in self._candidates():
                    self._running[number] = queue.popleft()[1]
                    return self._running[number]
                if self.stopped or (self._winding_down and not woken):
                    self._serving.discard(number)
                    return None
                self._idle.add(number)
                lingers = self._winding_down
            seconds = _LINGER_SECONDS if lingers else _ABSENCE_SECONDS if watches else None
            woken = _sleep_on(self._wakeups[number], seconds) or not lingers


def _sleep_on(wakeups: SimpleQueue[object], seconds: float | None) -> bool:
    """Waits for the next notification. Returns False if the time ran out."""
    try:
        wakeups.get(timeout=seconds)
    except Empty:
        return False
    return True


class InlinePool(Pool):
    """Runs each job as it is submitted, on the calling thread."""

    def submit(self, job: Job) -> None:
        self._require_usable()
        (worker,) = self.workers
        if not job.is_done:
            with worker.on_this_thread():
                job.run_here(worker)

    @property
    def is_forked_copy(self) -> bool:
        return False


@patch("atexit", When.THREADS, [], without="a worker could abort the exit")
def _stop_at_exit(_: object) -> None:
    """A hook stops the workers. If one is then inside a long call into C, on Linux before Python
    3.14 it replaces C++'s terminate handler, so that the thread sleeps and aborts nothing."""
    atexit.register(_stop_all)


def _stop_all() -> None:
    pools = [pool for pool in _pools if not pool.is_forked_copy]
    for pool in pools:
        pool.stop()
    threads = {thread for pool in pools for thread in pool.threads()}
    shutdown.end_at_exit(threads, {thread for pool in pools for thread in pool.busy_threads()})
