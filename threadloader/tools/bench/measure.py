"""Measures one loader. Speed and memory have separate passes, since reading memory is slow."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from . import BenchError, usage
from .loaders import Start
from .workload import SIZE, Workload

_WARM_UP_SHARE = 0.25
_FILL_SECONDS = 1.0


@dataclass(frozen=True)
class Speed:
    images_per_second: float
    first_batch_seconds: float
    cpu_seconds_per_image: float


def measure_speed(start: Start, workload: Workload, seconds: float) -> Speed:
    """Build a loader and take its batches as fast as they come, for at least `seconds`."""
    workload.dataset()  # Listing the folder is not the loader's work.
    created = time.perf_counter()
    with start(workload) as batches:
        next(batches)
        first_batch_seconds = time.perf_counter() - created
        processes = usage.process_tree()
        _consume(batches, workload.workers, seconds * _WARM_UP_SHARE, taken=1)

        cpu_before, began = usage.cpu_seconds(processes), time.perf_counter()
        images = _consume(batches, workload.workers, seconds) * workload.batch_size
        elapsed, cpu = time.perf_counter() - began, usage.cpu_seconds(processes) - cpu_before
    return Speed(images / elapsed, first_batch_seconds, cpu / images)


def measure_memory(start: Start, workload: Workload, count: int) -> list[int]:
    """Bytes over all processes after each of `count` batches, whose form is checked on the way."""
    readings = []
    held: list[Any] = []
    with start(workload) as batches:
        for taken in range(1, count + 1):
            # A loop still holds its last batch when the next arrives, and that moment is the peak.
            del held[:-1]
            held.append(next(batches))
            _check_batch(held[-1][0], held[-1][1], workload.batch_size)
            if taken % memory_cycle(workload) == 0:
                time.sleep(_FILL_SECONDS)  # As behind a slow step, prefetching runs to its limit.
            readings.append(usage.memory_bytes(usage.process_tree()))
    return readings


def memory_cycle(workload: Workload) -> int:
    """Batches from one pause to the next: enough to go through every prefetched buffer."""
    return 3 * workload.workers + 2


def _consume(batches: Iterator[Any], workers: int, seconds: float, taken: int = 0) -> int:
    # Workers deliver in bursts of one batch each. Stopping inside one would miscount their work.
    deadline = time.perf_counter() + seconds
    while taken == 0 or taken % workers or time.perf_counter() < deadline:
        next(batches)
        taken += 1
    return taken


def _check_batch(images: torch.Tensor, labels: torch.Tensor, batch_size: int) -> None:
    expected = (torch.float32, (batch_size, 3, SIZE, SIZE), True, (batch_size,))
    found = (images.dtype, tuple(images.shape), images.is_contiguous(), tuple(labels.shape))
    if found != expected:
        raise BenchError(f"dtype, shape, contiguity and label shape are {found}, not {expected}")
