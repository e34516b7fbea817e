"""Batches of image files, which the kernel reads, decodes and transforms a chunk at a time."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any

from ..cache.batches import cached_sources
from ..datasets.storage import Storage
from ..engine.profiling import profiled
from ..images.kernel import Progress
from ..images.local import BY_KERNEL, DECODED, SPARED, reporting
from .base import Work
from .batched import Batch, BatchedRoute, Fill, Filled
from .recognition import InnerDataset
from .records import Failure, Request
from .samples import NativeSamplesRoute
from .worker import Worker

# Small enough that several workers share the first batch and the last, and that a stop is prompt.
# Large enough that the GIL is needed for a negligible part of the time.
_CHUNK_SAMPLES = 32
_STAGES = {"read": Progress.READ, "decode": Progress.DECODE, "transform": Progress.TRANSFORM}


class ImagesRoute(BatchedRoute):
    may_hold_gil = False

    def cached_form(self) -> object:
        return {inner.writer.fixed_head.key for inner in self.catalog.inner}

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
            sources, lost, fetching = self._fetch(worker, batch, inner, at, paths)
            failures, progress = self._write_rows(worker, batch, inner, at, sources)
        by_pillow = sum(report[key] for key in report if key[0] == DECODED and key != BY_KERNEL)
        report[BY_KERNEL] = max(len(paths) - len(failures) - by_pillow - report[SPARED], 0)
        seconds = {stage: progress[slot] + fetching[slot] for stage, slot in _STAGES.items()}
        return Filled([lost.get(each.offset, each) for each in failures], seconds, images=report)

    def _fetch(
        self, worker: Worker, batch: Batch, inner: InnerDataset, at: int, paths: list[str]
    ) -> tuple[list[Any], dict[int, Failure], Progress]:
        """Replaces each path that the kernel need not or cannot read itself by what the cache or a
        download gives. Also returns the failed downloads by their row."""
        cache, storage, progress = self.epoch.cache, inner.storage, Progress()
        if not (cache or storage):
            return paths, {}, progress
        sources, lost, indices = [], {}, batch.request.indices
        row, verb = at, "downloading" if storage else "loading"
        worker.activity = lambda: f"{verb} {self.catalog.name_of(indices[row])}"
        found: Iterator[Any] = iter(paths)
        if cache:
            found = cached_sources(cache, inner.writer.fixed_head, inner.files, paths, progress)
        for row in range(at, at + len(paths)):
            worker.between_samples()
            source = next(found)
            if storage and type(source) is str:
                source = _download(storage, source, progress)
            if isinstance(source, Exception):
                lost[row] = self._skip_or_raise(row, indices[row], source)
                source = b""  # keeps the row's place, and fails at once
            sources.append(source)
        return sources, lost, progress


def _download(storage: Storage, url: str, progress: Progress) -> bytes | Exception:
    start = perf_counter()
    try:
        return storage.fetch(url)
    except Exception as error:
        return error
    finally:
        progress[Progress.READ] += perf_counter() - start
