"""The units of work. A job is one batch; its parts may run on different threads."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter, thread_time
from typing import Any, NamedTuple, Protocol


class Interrupted(BaseException):
    """Unwinds a worker whose pool has stopped. `except Exception` does not catch it."""


class Worker(Protocol):
    """The state that a pool's thread works with. It outlives a thread that ends while idle."""

    stopping: bool
    activity: Callable[[], str]  # says what it is working on, to any thread

    def on_this_thread(self) -> AbstractContextManager[Any]: ...

    def release(self) -> None:
        """Drops its state, on its own thread where that still exists."""


class Part(NamedTuple):
    run: Callable[[Any], Any]  # is given the Worker
    worker: int | None = None  # None: whichever is free first


class Job:
    """Some parts, with their results, errors and times."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = list(parts)
        self.results: list[Any] = [None] * len(parts)
        self.errors: list[BaseException | None] = [None] * len(parts)
        self.unfinished = len(parts)
        self.busy_seconds = 0.0
        self.cpu_seconds = 0.0

    @property
    def error(self) -> BaseException | None:
        """The error of the earliest part, so that it does not depend on timing."""
        return next((error for error in self.errors if error is not None), None)

    def run(self, part: int, worker: Worker, catch: type[BaseException]) -> tuple[float, float]:
        """Runs one part, and returns its wall and CPU seconds for `record`."""
        wall, cpu = perf_counter(), thread_time()
        try:
            self.results[part] = self.parts[part].run(worker)
        except catch as error:
            # Nobody reads that traceback, and it would hold the batch in a cycle.
            self.errors[part] = Interrupted() if isinstance(error, Interrupted) else error
        return perf_counter() - wall, thread_time() - cpu

    def run_here(self, worker: Worker) -> None:
        for part in range(len(self.parts)):
            self.record(*self.run(part, worker, Exception))
        self.parts = []

    def record(self, wall: float, cpu: float) -> None:
        self.busy_seconds += wall
        self.cpu_seconds += cpu
        self.unfinished -= 1
