"""The units of work. A job is one batch; its parts may run on different threads."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter, thread_time
from typing import Any, NamedTuple, Protocol

from ..isolation.gate import Interrupted
from .scheduler import run_queue_seconds

_SAMPLING_SECONDS = 0.01  # between the parts whose wait for a core is looked up, which takes 50 µs
_next_sample = [0.0]


class Worker(Protocol):
    """The state that a pool's thread works with. It outlives a thread that ends while idle."""

    activity: Callable[[], str]  # says what it is working on, to any thread

    def stop(self) -> None:
        """Tells it, from any thread, to leave its part at the next sample."""

    def on_this_thread(self) -> AbstractContextManager[Any]: ...

    def release(self) -> None:
        """Drops its state, on its own thread where that still exists."""


class Part(NamedTuple):
    run: Callable[[Any], Any]  # is given the Worker
    worker: int | None = None  # None: whichever is free first


class Times(NamedTuple):
    """Seconds spent in parts."""

    busy: float = 0.0
    cpu: float = 0.0
    sampled: float = 0.0  # the part of `busy` for which `queued` is known
    queued: float = 0.0  # ready to run, but without a core

    def plus(self, other: "Times") -> "Times":
        return Times(*map(operator.add, self, other))


class Job:
    """Some parts, with their results, errors and times."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = list(parts)
        self.results: list[Any] = [None] * len(parts)
        self.errors: list[BaseException | None] = [None] * len(parts)
        self.unfinished = len(parts)
        self.times = Times()

    @property
    def error(self) -> BaseException | None:
        """The error of the earliest part, so that it does not depend on timing."""
        return next((error for error in self.errors if error is not None), None)

    def run(self, part: int, worker: Worker, catch: type[BaseException]) -> Times:
        """Runs one part, and returns its times for `record`."""
        wall, cpu, queued = perf_counter(), thread_time(), None
        if wall >= _next_sample[0]:
            _next_sample[0], queued = wall + _SAMPLING_SECONDS, run_queue_seconds()
        try:
            self.results[part] = self.parts[part].run(worker)
        except catch as error:
            # Nobody reads that traceback, and it would hold the batch in a cycle.
            self.errors[part] = Interrupted() if isinstance(error, Interrupted) else error
        if queued is None:
            return Times(perf_counter() - wall, thread_time() - cpu)
        queued, busy = run_queue_seconds() - queued, perf_counter() - wall
        return Times(busy, thread_time() - cpu, busy, queued)

    def run_here(self, worker: Worker) -> None:
        for part in range(len(self.parts)):
            self.record(self.run(part, worker, Exception))
        self.parts = []

    def record(self, times: Times) -> None:
        self.times = self.times.plus(times)
        self.unfinished -= 1
