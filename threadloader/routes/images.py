"""Encoded files through the kernel, a chunk of a batch at a time."""

from functools import partial
from itertools import groupby
from typing import Any

from ..engine.ranges import profiled
from ..vision.kernel import Progress
from .batched import Batch, BatchedRoute, Fill
from .leaves import Leaf
from .worker import Worker

# Small enough that several workers share the first batch and the last, and that a stop is prompt.
# Large enough that the GIL is needed for a negligible part of the time.
_CHUNK_SAMPLES = 32


class ImagesRoute(BatchedRoute):
    may_hold_gil = False

    def _divide(self, batch: Batch) -> list[Fill]:
        leaves: list[Leaf | None] = []
        paths, batch.targets = [], []
        for offset, index in enumerate(batch.indices):
            try:
                leaf, inner = self._catalog.locate(index)
                path, target = leaf.record(inner)
                leaves.append(leaf)
            except Exception as error:
                error.add_note(f"Raised for the sample at index {index!r}.")
                self._fail(batch, offset, error)
                path = target = None
                leaves.append(None)
            paths.append(path)
            batch.targets.append(target)

        fills: list[Fill] = []
        end = 0
        for owner, run in groupby(leaves):
            first, end = end, end + len(list(run))
            for start in range(first, end, _CHUNK_SAMPLES) if owner else ():
                chunk = paths[start : min(start + _CHUNK_SAMPLES, end)]
                fills.append(partial(self._fill, batch, owner, start, chunk))
        return fills

    def _fill(
        self, batch: Batch, leaf: Any, start: int, paths: list[str], worker: Worker
    ) -> dict[str, float]:
        with profiled("images"):
            progress = self._make_rows(worker, batch, leaf, start, paths)
        return {
            "read": progress[Progress.READ],
            "decode": progress[Progress.DECODE],
            "transform": progress[Progress.TRANSFORM],
        }
