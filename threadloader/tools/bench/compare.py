"""Measures several loaders on one workload in turn, each in a process of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from . import BenchError
from .loaders import Start, start_threadloader, start_torch
from .measure import Speed, measure_memory, measure_speed, memory_cycle
from .process import own_process
from .rounds import alternate
from .workload import Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Contender:
    name: str
    start: Start
    packages: Path | None = None  # A side folder that only this contender imports from.


TORCH = Contender("torch", start_torch)
THREADLOADER = Contender("threadloader", start_threadloader)


@dataclass(frozen=True)
class Runner:
    """A contender with its process, which is idle between calls."""

    contender: Contender
    process: Executor

    def call(self, measure: Callable[..., T], *arguments: Any) -> T:
        """Run `measure(start, *arguments)` in the contender's process."""
        try:
            return self.process.submit(measure, self.contender.start, *arguments).result()
        except Exception as error:
            # torch puts a worker's whole traceback in the message; the cause is its last line.
            reason = (str(error).strip() or repr(error)).splitlines()[-1]
            raise BenchError(f"{self.contender.name} failed: {reason}") from error


@dataclass(frozen=True)
class Result:
    speeds: list[Speed]  # One per round.
    peak_memory_bytes: int

    @property
    def rates(self) -> list[float]:
        return [speed.images_per_second for speed in self.speeds]


@contextlib.contextmanager
def start_runners(contenders: Sequence[Contender]) -> Iterator[dict[str, Runner]]:
    with contextlib.ExitStack() as stack:
        yield {
            contender.name: Runner(contender, stack.enter_context(own_process(contender.packages)))
            for contender in contenders
        }


def compare(
    runners: dict[str, Runner], workload: Workload, rounds: int, seconds: float
) -> dict[str, Result]:
    # Memory goes first: the heaps are still fresh, and no timing then overlaps an import.
    memory = {
        name: max(runner.call(measure_memory, workload, memory_cycle(workload)))
        for name, runner in runners.items()
    }
    timings = {
        name: functools.partial(runner.call, measure_speed, workload, seconds)
        for name, runner in runners.items()
    }
    speeds = alternate(timings, rounds)
    return {name: Result(speeds[name], memory[name]) for name in runners}
