"""Batches that a worker makes sample by sample from a map-style dataset."""

import reprlib
from functools import partial
from time import perf_counter
from typing import Any

from torch.utils.data import Subset

from ..batches.staging import Staging
from .base import Fetcher, Work
from .profiling import profiled
from .recognition import is_unmodified
from .records import Failure, Loaded, Request
from .worker import Worker

_SHORT = reprlib.Repr()
_SHORT.maxlist, _SHORT.maxstring, _SHORT.maxother = 1024, 200, 200

Fetched = tuple[Any, int, list[Failure]]  # the samples, their number, and those that failed


class SampleFetcher(Fetcher):
    """Runs the dataset's own code, on the worker that torch would use and so with its draws."""

    def work(self, request: Request) -> Work:
        return Work(partial(self._load_samples, request, self.epoch.delivery.reserve()))

    def _load_samples(
        self, request: Request, staging: Staging, worker: Worker, _: object
    ) -> Loaded:
        count = len(request.indices) if isinstance(request.indices, list) else 0
        return self._deferring(partial(self._load, worker, request), worker, count, staging)

    def _load(self, worker: Worker, request: Request, staging: Staging | None) -> Loaded:
        dataset = worker.dataset
        batched, start = self.settings.batched, perf_counter()
        fetch = self._fetch_batch if batched and _has_getitems(dataset) else self._fetch_each
        with profiled("load"):
            samples, size, failures = fetch(worker, dataset, request)
        seconds, batch = {"load": perf_counter() - start}, None
        if size or not failures:
            worker.reseed(self.epoch, request.batch_key, "collate")
            batch, seconds["collate"] = worker.collate(samples if batched else samples[0], staging)
        return Loaded(batch, size, failures, seconds)

    def _fetch_each(self, worker: Worker, dataset: Any, request: Request) -> Fetched:
        samples, failures, index, seeded = [], [], None, self.settings.seeded
        worker.activity = lambda: f"loading {self.catalog.name_of(index)}"
        indices = request.indices if self.settings.batched else [request.indices]
        for offset, index in enumerate(indices):
            worker.between_samples()
            worker.rows.next_sample()
            if seeded:
                worker.reseed(self.epoch, *request.sample_key(offset))
            try:
                samples.append(dataset[index])
            except Exception as error:
                failures.append(self.skip_or_raise(offset, index, error))
        return samples, len(samples), failures

    def _fetch_batch(self, worker: Worker, dataset: Any, request: Request) -> Fetched:
        """Calls `__getitems__`. If that fails and may be skipped, tries each index alone."""
        indices = request.indices
        worker.activity = lambda: f"in __getitems__ with the indices {_SHORT.repr(indices)}"
        worker.reseed(self.epoch, request.batch_key)
        try:
            size = len(indices) if hasattr(indices, "__len__") else 1
            return dataset.__getitems__(indices), size, []
        except Exception as error:
            if not self._may_skip(error):
                raise
        good, results, failures = [], [], []
        for offset, index in enumerate(indices):
            try:
                results.append(dataset.__getitems__([index]))
                good.append(index)
            except Exception as error:
                failures.append(Failure(offset, index, self.catalog.path_of(index), error))
        if all(type(result) is list and len(result) == 1 for result in results):
            return [sample for (sample,) in results], len(good), failures
        return dataset.__getitems__(good), len(good), failures  # only it can join its results


def _has_getitems(dataset: Any) -> bool:
    """A Subset only forwards. Seeing through it lets errors and timeouts name one index."""
    while is_unmodified(dataset, Subset):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
