"""Data that is already in memory: one gather, and for images one transform, per batch."""

import math
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from ..batches.staging import Staging
from ..engine.profiling import profiled
from .base import Route, Work
from .batched import Batch, BatchedRoute, Filled
from .catalog import Catalog
from .recognition import is_plain_tensor, is_unmodified
from .records import Epoch, Loaded, Request
from .samples import NativeSamplesRoute
from .worker import Worker, part

_INLINE_BYTES = 256 << 10
_INLINE_SECONDS = 0.001
_MOST_OVERRUN_SECONDS = 0.05


class _InlineBudget:
    """Lets the training thread make small batches itself, since a hand-over would cost it more.

    It stops once they prove slow: the data may be a mapped file that is not in memory at all.
    """

    def __init__(self) -> None:
        self._overrun = 0.0

    def allows(self, size: int) -> bool:
        return size <= _INLINE_BYTES and self._overrun < _MOST_OVERRUN_SECONDS

    def charge(self, start: float) -> dict[str, float]:
        """Counts the time since `start`, and returns it as the gather stage."""
        seconds = perf_counter() - start
        if self._overrun < _MOST_OVERRUN_SECONDS:
            self._overrun = max(self._overrun + seconds - _INLINE_SECONDS, 0)
        return {"gather": seconds}


class _RowFinder:
    """Turns a batch of indices into rows of the one dataset inside any number of Subsets."""

    def __init__(self, dataset: Any) -> None:
        self._tables = []
        while is_unmodified(dataset, Subset):
            indices, dataset = dataset.indices, dataset.dataset
            self._tables.append(indices.numpy() if is_plain_tensor(indices) else indices)
        self._tables.append(np.arange(len(dataset)))  # which checks them and wraps negative ones

    def find(self, indices: Any) -> np.ndarray | None:
        """Returns None for unusual or wrong indices, which are left to the dataset's own code."""
        if isinstance(indices, Iterator):  # which must not be used up here
            return None
        try:
            for table in self._tables:
                if type(table) is np.ndarray:
                    indices = table[_integers(indices)]
                else:  # as Subset asks: a pandas Series answers by label, but converts by position
                    indices = [table[index] for index in indices]
        except Exception:
            return None
        return indices


def _integers(indices: Any) -> np.ndarray:
    values = np.asarray(indices)
    if values.ndim != 1 or values.dtype.kind not in "iu" or not values.size:
        raise TypeError("not a list of integers")
    return values


class TensorsRoute(Route):
    """Gathers the rows of a TensorDataset with one index_select for each tensor."""

    def __init__(self, epoch: Epoch, catalog: Catalog) -> None:
        super().__init__(epoch, catalog)
        self._rows, self._budget = _RowFinder(catalog.dataset), _InlineBudget()
        self._tensors = catalog.inner[0].dataset.tensors
        self._row_bytes = sum(tensor[:1].nbytes for tensor in self._tensors)
        self.runs_user_code = self.settings.calls_worker_init_fn

    def work(self, request: Request) -> Work:
        rows = self._rows.find(request.indices)
        if rows is None:
            return NativeSamplesRoute(self.epoch, self.catalog).work(request)
        gather = part(self._gather, rows, self.epoch.delivery.reserve())
        inline = not self.runs_user_code and self._budget.allows(len(rows) * self._row_bytes)
        return Work([gather], runs_inline=inline)

    def _gather(self, worker: Worker, _: object, rows: np.ndarray, staging: Staging) -> Loaded:
        worker.activity = lambda: "gathering rows"
        start, index, batch = perf_counter(), torch.from_numpy(rows), []
        with profiled("gather"):
            for tensor in self._tensors:
                out = staging.empty((len(rows), *tensor.shape[1:]), tensor.dtype)
                batch.append(torch.index_select(tensor, 0, index, out=out))
        return Loaded(batch, len(rows), seconds=self._budget.charge(start))


class PixelsRoute(BatchedRoute):
    """Gathers and transforms images that are in one array, as those of MNIST and CIFAR are."""

    def __init__(self, epoch: Epoch, catalog: Catalog) -> None:
        super().__init__(epoch, catalog)
        (self._inner,) = catalog.inner
        self._rows, self._budget = _RowFinder(catalog.dataset), _InlineBudget()
        labels = self._inner.dataset.targets
        plain = isinstance(labels, torch.Tensor) and (labels.dtype, labels.ndim) == (torch.int64, 1)
        self._labels = labels.numpy() if plain and self._shape[0] == 1 else None
        # What is left of a batch with a wrong index goes through the user's transform.
        self.runs_user_code |= self.settings.on_error == "skip"

    def work(self, request: Request) -> Work:
        rows = self._rows.find(request.indices)
        if rows is None:
            return NativeSamplesRoute(self.epoch, self.catalog).work(request)
        request = request._replace(indices=list(request.indices))
        work = self._plan(request, self._targets(rows), [], [partial(self._fill, rows)])
        size = len(rows) * math.prod(self._shape) * self._dtype.itemsize
        inline = self._is_one_call and not self.runs_user_code and self._budget.allows(size)
        return work._replace(runs_inline=inline)

    def _targets(self, rows: np.ndarray) -> list[Any] | torch.Tensor:
        if self._labels is None:
            return [self._inner.record(row)[1] for row in rows.tolist()]
        labels = self._labels[rows]
        return labels.tolist() if self.runs_user_code else torch.from_numpy(labels)

    def _fill(self, rows: np.ndarray, worker: Worker, _: object, batch: Batch) -> Filled:
        start, pixels = perf_counter(), self._inner.pixels
        assert pixels is not None
        with profiled("gather"):
            failures, _ = self._write_rows(worker, batch, self._inner, 0, pixels[rows])
        return Filled(failures, self._budget.charge(start))
