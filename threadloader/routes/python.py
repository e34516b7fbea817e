"""Batches made sample by sample, by a map-style dataset's __getitem__ or by a plan."""

from time import perf_counter
from typing import Any

from torch.utils.data import Subset

from ..batches.staging import Staging
from ..engine.ranges import profiled
from .base import Epoch, Failure, Loaded, Request, Route, Work, name_sample
from .catalog import Catalog
from .leaves import is_unmodified
from .worker import Worker, part, shorten


class PythonRoute(Route):
    """Each batch goes to the worker that torch would give it to, and so gets the same draws."""

    def __init__(self, epoch: Epoch, catalog: Catalog, planned: bool = False) -> None:
        """With `planned`, the kernel does the steps of a recognised dataset that it can."""
        self._epoch = epoch
        self._catalog = catalog
        self._planned = planned

    def begin(self, worker: Worker) -> None:
        worker.source = None
        if self._planned:
            catalog = Catalog(worker.dataset)  # worker_init_fn may have changed it
            worker.source = catalog if catalog.native_leaves() else None

    def work(self, request: Request) -> Work:
        staging = self._epoch.delivery.reserve() if self._epoch.threaded else None
        return Work([part(self._load, request, staging, worker=request.worker)])

    def _load(self, worker: Worker, request: Request, staging: Staging | None) -> Loaded:
        epoch, loaded, start = self._epoch, Loaded(), perf_counter()
        source = worker.source if self._planned and worker.source else worker.dataset
        with profiled("load"):
            if epoch.batched and _loads_whole_batches(source):
                samples = self._at_once(worker, source, request, loaded)
            else:
                samples = self._one_by_one(worker, source, request, loaded)
        loaded.seconds["load"] = perf_counter() - start
        if loaded.failures and not loaded.size:
            return loaded
        if epoch.seeded:
            worker.reseed(epoch, request.number, "collate")
        worker.collate(samples if epoch.batched else samples[0], loaded, staging)
        return loaded

    def _one_by_one(self, worker: Worker, source: Any, request: Request, loaded: Loaded) -> Any:
        epoch, samples, index = self._epoch, [], None
        worker.doing = lambda: f"loading {name_sample(index, self._catalog.path_of(index))}"
        for offset, index in enumerate(request.indices if epoch.batched else [request.indices]):
            worker.check_stopping()
            if epoch.seeded:
                worker.reseed(epoch, request.number, offset)
            try:
                samples.append(source[index])
            except Exception as error:
                if not may_skip(epoch, error):
                    raise
                loaded.failures.append(Failure(offset, index, self._catalog.path_of(index), error))
        loaded.size = len(samples)
        return samples

    def _at_once(self, worker: Worker, source: Any, request: Request, loaded: Loaded) -> Any:
        epoch, indices = self._epoch, request.indices
        worker.doing = lambda: f"in __getitems__ with the indices {shorten(indices)}"
        if epoch.seeded:
            worker.reseed(epoch, request.number)
        try:
            loaded.size = len(indices) if hasattr(indices, "__len__") else 1
            return source.__getitems__(indices)
        except Exception as error:
            if not may_skip(epoch, error):
                raise
        good, results = [], []
        for offset, index in enumerate(indices):
            try:
                results.append(source.__getitems__([index]))
                good.append(index)
            except Exception as error:
                loaded.failures.append(Failure(offset, index, self._catalog.path_of(index), error))
        loaded.size = len(good)
        if all(type(result) is list and len(result) == 1 for result in results):
            return [sample for (sample,) in results]
        return source.__getitems__(good)  # only it knows how its results join


def may_skip(epoch: Epoch, error: Exception) -> bool:
    """Running out of memory is not the sample's fault."""
    return epoch.skips and not isinstance(error, MemoryError)


def _loads_whole_batches(dataset: Any) -> bool:
    """A Subset only forwards. Seeing through it lets errors and timeouts name one index."""
    while is_unmodified(dataset, Subset):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
