"""Data that is already in memory: one gather, and for images one transform, per batch."""

import math
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from ..batches.staging import Staging
from ..engine.ranges import profiled
from .base import Epoch, Loaded, Request, Route, Work
from .batched import Batch, BatchedRoute, Fill, maker_of
from .catalog import Catalog
from .leaves import is_unmodified
from .python import PythonRoute
from .worker import Worker, part

_TINY_BYTES = 256 << 10
_TINY_SECONDS = 0.001
_MOST_OVERRUN_SECONDS = 0.05


class _Shortcut:
    """Says which batches the training thread makes itself, since a hand-over would cost it more.

    None, once they have proved slow: the data may be a mapped file that is not in memory at all.
    """

    def __init__(self) -> None:
        self._overrun = 0.0

    def suits(self, size: int) -> bool:
        return size <= _TINY_BYTES and self._overrun < _MOST_OVERRUN_SECONDS

    def note(self, start: float) -> dict[str, float]:
        seconds = perf_counter() - start
        if self._overrun < _MOST_OVERRUN_SECONDS:
            self._overrun = max(self._overrun + seconds - _TINY_SECONDS, 0)
        return {"gather": seconds}


class _Rows:
    """Turns a batch of indices into rows of the one dataset inside any number of Subsets."""

    def __init__(self, catalog: Catalog) -> None:
        self._tables = []
        dataset = catalog.dataset
        while is_unmodified(dataset, Subset):
            self._tables.append(_table_of(dataset.indices))
            dataset = dataset.dataset
        self._tables.append(np.arange(len(dataset)))  # which checks them and wraps negative ones

    def find(self, indices: Any) -> np.ndarray | None:
        """None for indices that are odd or wrong, on which the dataset itself must rule."""
        rows = _integers(indices)
        try:
            for table in self._tables:
                rows = None if table is None or rows is None else table[rows]
        except IndexError:
            return None
        return rows


def _table_of(indices: Any) -> np.ndarray | None:
    if type(indices) not in (list, tuple, range, np.ndarray, torch.Tensor):
        try:  # as Subset asks: a pandas Series answers by label, but converts by position
            indices = [indices[place] for place in range(len(indices))]
        except Exception:
            return None
    return _integers(indices)


def _integers(indices: Any) -> np.ndarray | None:
    try:
        values = np.asarray(indices)
    except (TypeError, ValueError):
        return None
    return values if values.ndim == 1 and values.dtype.kind in "iu" else None


class TensorsRoute(Route):
    def __init__(self, epoch: Epoch, catalog: Catalog, has_init: bool) -> None:
        self._epoch = epoch
        self._rows = _Rows(catalog)
        self._by_sample = PythonRoute(epoch, catalog)
        self._shortcut = _Shortcut()
        self._tensors = catalog.leaves[0].dataset.tensors
        self._row_bytes = sum(tensor[:1].nbytes for tensor in self._tensors)
        self.runs_user_code = has_init

    def begin(self, worker: Worker) -> None:
        if self.runs_user_code:  # which may have given this worker other tensors
            worker.source = Catalog(worker.dataset, recognises=False).leaves[0].dataset.tensors

    def work(self, request: Request) -> Work:
        rows = self._rows.find(request.indices)
        if rows is None:
            return self._by_sample.work(request)
        worker = request.worker if self.runs_user_code else None
        gather = part(self._gather, rows, self._epoch.delivery.reserve(), worker=worker)
        is_tiny = not self.runs_user_code and self._shortcut.suits(len(rows) * self._row_bytes)
        return Work([gather], is_tiny=is_tiny)

    def _gather(self, worker: Worker, rows: np.ndarray, staging: Staging) -> Loaded:
        worker.doing = lambda: "gathering rows"
        start, index, batch = perf_counter(), torch.from_numpy(rows), []
        with profiled("gather"):
            for tensor in worker.source or self._tensors:
                out = staging.empty((len(rows), *tensor.shape[1:]), tensor.dtype)
                batch.append(torch.index_select(tensor, 0, index, out=out))
        return Loaded(batch, len(rows), seconds=self._shortcut.note(start))


class PixelsRoute(BatchedRoute):
    def __init__(self, epoch: Epoch, catalog: Catalog, collate_fn: Any, has_init: bool) -> None:
        super().__init__(epoch, catalog, collate_fn, has_init)
        (self._leaf,) = catalog.leaves
        self._rows = _Rows(catalog)
        self._by_sample = PythonRoute(epoch, catalog)
        self._shortcut = _Shortcut()
        targets = self._leaf.dataset.targets
        whole = (
            isinstance(targets, torch.Tensor) and targets.dtype == torch.int64 and targets.ndim == 1
        )
        self._whole_targets = targets.numpy() if whole and self._shape[0] == 1 else None
        # What is left of a batch with a wrong index goes through the user's transform.
        self.runs_user_code |= epoch.skips

    def work(self, request: Request) -> Work:
        rows = self._rows.find(request.indices)
        if rows is None:
            return self._by_sample.work(request)
        self._found = rows  # for _divide
        is_simple = maker_of(self._leaf).is_one_call and not self.runs_user_code
        size = len(rows) * math.prod(self._shape) * self._dtype.itemsize
        return super().work(request)._replace(is_tiny=is_simple and self._shortcut.suits(size))

    def _divide(self, batch: Batch) -> list[Fill]:
        rows = self._found
        if self._whole_targets is None:
            batch.targets = [self._leaf.record(row)[1] for row in rows.tolist()]
        elif self.runs_user_code:
            batch.targets = self._whole_targets[rows].tolist()
        else:
            batch.targets = torch.from_numpy(self._whole_targets[rows])
        return [partial(self._fill, batch, rows)]

    def _fill(self, batch: Batch, rows: np.ndarray, worker: Worker) -> dict[str, float]:
        start = perf_counter()
        assert self._leaf.pixels is not None
        with profiled("gather"):
            self._make_rows(worker, batch, self._leaf, 0, self._leaf.pixels[rows])
        return self._shortcut.note(start)
