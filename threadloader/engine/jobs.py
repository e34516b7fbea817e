"""The unit of work: one batch, or the start of an epoch, for one worker."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter, thread_time
from typing import Any, NamedTuple, Protocol

from ..isolation.gate import Interrupted
from .scheduler import run_queue_seconds

_SAMPLING_SECONDS = 0.1  # between the jobs whose wait for a core is looked up, which takes 50 µs
_next_sample = [0.0]


class Worker(Protocol):
    """The state that a pool's thread works with. It outlives a thread that ends while idle."""

    activity: Callable[[], str]  # says what it is working on, to any thread

    def stop(self) -> None:
        """Tells it, from any thread, to leave its job at the next sample."""

    def on_this_thread(self) -> AbstractContextManager[Any]: ...

    def release(self) -> None:
        """Drops its state, on its own thread where that still exists."""


class Times(NamedTuple):
    """Seconds spent in jobs."""

    busy: float = 0.0
    cpu: float = 0.0
    sampled: float = 0.0  # the part of `busy` for which `queued` is known
    queued: float = 0.0  # ready to run, but without a core

    def plus(self, other: "Times") -> "Times":
        return Times(*map(operator.add, self, other))


class Job:
    """A call on one worker, with its result or error and its times."""

    def __init__(self, call: Callable[[Any], Any] | None, worker: int) -> None:
        """`call` is given the Worker. A job without one is done from the start."""
        self.call, self.worker = call, worker
        self.is_done = call is None
        self.result: Any = None
        self.error: BaseException | None = None
        self.times = Times()

    def run(self, worker: Worker, catch: type[BaseException]) -> None:
        """Makes the call. Whoever runs it sets `is_done`."""
        call, self.call = self.call, None
        assert call is not None
        wall, cpu, queued = perf_counter(), thread_time(), None
        if wall >= _next_sample[0]:
            _next_sample[0], queued = wall + _SAMPLING_SECONDS, run_queue_seconds()
        try:
            self.result = call(worker)
        except catch as error:
            # Nobody reads that traceback, and it would hold the batch in a cycle.
            self.error = Interrupted() if isinstance(error, Interrupted) else error
        if queued is None:
            self.times = Times(perf_counter() - wall, thread_time() - cpu)
        else:
            queued, busy = run_queue_seconds() - queued, perf_counter() - wall
            self.times = Times(busy, thread_time() - cpu, busy, queued)

    def run_here(self, worker: Worker) -> None:
        self.run(worker, Exception)
        self.is_done = True
