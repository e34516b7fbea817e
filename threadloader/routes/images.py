"""Batches of image files, which the kernel reads, decodes and transforms a chunk at a time."""

from functools import partial
from itertools import groupby
from time import perf_counter

from ..engine.profiling import profiled
from ..vision.kernel import Progress
from ..vision.local import BY_KERNEL, DECODED, reporting
from .base import Work
from .batched import Batch, BatchedRoute, Fill, Filled
from .python import NativeSamplesRoute
from .recognition import InnerDataset
from .records import Failure, Request
from .worker import Worker

# Small enough that several workers share the first batch and the last, and that a stop is prompt.
# Large enough that the GIL is needed for a negligible part of the time.
_CHUNK_SAMPLES = 32
_STAGES = {"read": Progress.READ, "decode": Progress.DECODE, "transform": Progress.TRANSFORM}


class ImagesRoute(BatchedRoute):
    may_hold_gil = False

    def work(self, request: Request) -> Work:
        request = request._replace(indices=list(request.indices))
        if not request.indices:  # what an empty batch looks like is up to collate_fn
            return NativeSamplesRoute(self.epoch, self.catalog).work(request)
        owners: list[InnerDataset | None] = []
        paths, targets, failures = [], [], []
        for offset, index in enumerate(request.indices):
            try:
                inner, inner_index = self.catalog.locate(index)
                path, target = inner.record(inner_index)
                owners.append(inner)
            except Exception as error:
                error.add_note(f"Raised for the sample at index {index!r}.")
                failures.append(self._skip_or_raise(offset, index, error))
                path = target = None
                owners.append(None)
            paths.append(path)
            targets.append(target)

        # A chunk comes from one dataset, since each has its own transform.
        fills: list[Fill] = []
        end = 0
        for owner, run in groupby(owners):
            first, end = end, end + len(list(run))
            if owner:
                for start in range(first, end, _CHUNK_SAMPLES):
                    chunk = paths[start : min(start + _CHUNK_SAMPLES, end)]
                    fills.append(partial(self._fill, owner, start, chunk))
        return self._plan(request, targets, failures, fills)

    def _fill(
        self,
        inner: InnerDataset,
        at: int,
        paths: list[str],
        worker: Worker,
        _: object,
        batch: Batch,
    ) -> Filled:
        with profiled("images"), reporting() as report:
            if inner.storage:
                failures, progress = self._write_downloads(worker, batch, inner, at, paths)
            else:
                failures, progress = self._write_rows(worker, batch, inner, at, paths)
        by_pillow = sum(report[key] for key in report if key[0] == DECODED and key != BY_KERNEL)
        report[BY_KERNEL] = max(len(paths) - len(failures) - by_pillow, 0)
        seconds = {stage: progress[slot] for stage, slot in _STAGES.items()}
        return Filled(failures, seconds, images=report)

    def _write_downloads(
        self, worker: Worker, batch: Batch, inner: InnerDataset, at: int, urls: list[str]
    ) -> tuple[list[Failure], Progress]:
        """As `_write_rows`, for files in object storage."""
        assert inner.storage is not None
        files, lost, index, start = [], {}, None, perf_counter()
        worker.activity = lambda: f"downloading {self.catalog.name_of(index)}"
        for row, url in enumerate(urls, at):
            worker.check_stopping()
            index = batch.request.indices[row]
            try:
                files.append(inner.storage.fetch(url))
            except Exception as error:
                lost[row] = self._skip_or_raise(row, index, error)
                files.append(b"")  # keeps the row's place, and fails at once
        seconds = perf_counter() - start
        failures, progress = self._write_rows(worker, batch, inner, at, files)
        progress[Progress.READ] += seconds
        return [lost.get(each.offset, each) for each in failures], progress
