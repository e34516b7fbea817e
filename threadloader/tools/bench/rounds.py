"""Compares runs on a machine whose speed drifts, by taking turns and dividing within rounds."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def alternate(runs: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Call every run once a round, and return each one's results in round order.

    Every other round goes backwards, so that a steady drift favours nobody.
    """
    names = list(runs)
    turns = [name for index in range(rounds) for name in (names[::-1] if index % 2 else names)]
    results: dict[str, list[T]] = {name: [] for name in names}
    for name in tqdm(turns, desc="measuring", unit="run", leave=False, disable=None):
        results[name].append(runs[name]())
    return results


def ratios(values: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Divide round by round, so that a slow spell which hit both sides cancels out."""
    return [value / base for value, base in zip(values, baseline, strict=True)]


def median_ratio(values: Sequence[float], baseline: Sequence[float]) -> float:
    return statistics.median(ratios(values, baseline))
