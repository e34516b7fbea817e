"""Encoded files through the kernel, a chunk of a batch at a time."""

from functools import partial
from itertools import groupby
from typing import Any

from ..engine.ranges import profiled
from ..vision.kernel import Progress
from .batched import Batch, BatchedRoute, Fill
from .leaves import Leaf
from .worker import Worker

# Small enough that all workers share the first batch and the last, and that a stop is prompt.
# Large enough that the GIL is needed for a negligible part of the time.
_CHUNK_SAMPLES = 16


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
        worker.check_stopping()
        progress = Progress()

        def name_of(offset: int) -> str:
            return self._name(batch.indices[start + offset])

        worker.doing = lambda: f"loading {name_of(int(progress[Progress.CURRENT]))}"
        out = batch.images.array()[start : start + len(paths)]
        with profiled("images"):
            failures = self._recipe(leaf, batch).render(
                paths, out, name_of, batch.key, start, progress
            )
        for offset, error in failures:
            progress[Progress.CURRENT] = offset
            self._fail(batch, start + offset, error)
        return {
            "read": progress[Progress.READ],
            "decode": progress[Progress.DECODE],
            "transform": progress[Progress.TRANSFORM],
        }
