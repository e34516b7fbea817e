"""What the runs with a pass mark share: timing an epoch, and a table of figures against marks."""

import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any

from threadloader.tools.bench.report import describe_machine, ratio_with_range, table


def epoch_seconds(loader: Iterable[Any], step: Callable[[], Any] = lambda: None) -> float:
    start = time.perf_counter()
    for _ in loader:
        step()
    return time.perf_counter() - start


class Scorecard:
    def __init__(self, *columns: str) -> None:
        self._header = [*columns, "ratio (range)", "required"]
        self._rows: list[list[str]] = []
        self._reached = True

    def add(
        self,
        cells: Sequence[str],
        per_round: Sequence[float],
        least: float | None = None,
        most: float | None = None,
    ) -> None:
        ratio = median(per_round)
        reached = (least is None or ratio >= least) and (most is None or ratio <= most)
        mark = f"at least {least:g}" if least else f"at most {most:g}" if most else ""
        self._rows.append([*cells, ratio_with_range(per_round), mark + ": MISSED" * (not reached)])
        self._reached &= reached

    def finish(self) -> int:
        """Prints the table, and returns the exit status."""
        print(table(self._header, self._rows), f"\n\n{describe_machine()}", sep="")
        return 0 if self._reached else 1
