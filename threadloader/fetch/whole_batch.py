"""Batches of a known dataset, made without a call of its __getitem__ and with the same result."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ..batches.staging import Staging, is_plain_stack
from ..images import hooks, kernel
from ..images.kernel import Progress
from ..images.local import caching, reporting
from .base import Work
from .catalog import Catalog
from .files import Opened, open_files
from .image_batch import ImageBatch
from .profiling import profiled
from .recognition import Kind, Known
from .records import Epoch, Loaded, Request
from .route import Route, obstacle_among
from .samples import SampleFetcher
from .worker import Worker

_INLINE_BYTES = 256 << 10
_INLINE_SECONDS = 0.001
_MOST_OVERRUN_SECONDS = 0.05

Record = tuple[Known | None, Any, Any]  # a sample's dataset, source and target, or else its error


class BatchFetcher(SampleFetcher):
    """Gathers or renders a batch at once. One that it cannot make goes sample by sample.

    The training thread makes small batches from memory itself, since a hand-over would cost it
    more. That stops once they prove slow: the data may be a mapped file.
    """

    def __init__(self, epoch: Epoch, route: Route) -> None:
        super().__init__(epoch, route)
        self._overrun, self._most_inline = 0.0, -1
        if route.is_frozen and route.name == "arrays":
            self._most_inline = _INLINE_BYTES // max(_sample_bytes(route.known[0]), 1)

    def work(self, request: Request) -> Work:
        if isinstance(request.indices, Iterator):
            request = request._replace(indices=list(request.indices))
        count = len(request.indices) if hasattr(request.indices, "__len__") else math.inf
        if count > self._most_inline or self._overrun > _MOST_OVERRUN_SECONDS:
            self._most_inline = -1  # for good, or a worker's draws could come out of order
        load = partial(self._load_batch, request, self.epoch.delivery.reserve())
        return Work(load, runs_inline=count <= self._most_inline)

    def _load_batch(self, request: Request, staging: Staging, worker: Worker, _: object) -> Loaded:
        start, catalog = perf_counter(), self.catalog
        if not self.route.is_frozen:  # the user's code may have edited the dataset
            catalog = Catalog(worker.dataset, catalog.fidelity)
        worker.activity = lambda: "gathering rows"
        loaded = self._gather(worker, catalog, request, staging)
        if loaded:
            seconds = perf_counter() - start
            loaded.seconds["gather"] = seconds - loaded.seconds.get("collate", 0)
            self._overrun = max(self._overrun + seconds - _INLINE_SECONDS, 0)
            return loaded
        return self._render(worker, catalog, request, staging) or self._load_samples(
            request, staging, worker, None
        )

    def _gather(
        self, worker: Worker, catalog: Catalog, request: Request, staging: Staging
    ) -> Loaded | None:
        """For one dataset in memory, and indices that are all right."""
        known = catalog.known(catalog.inside_subsets[0])
        if known.kind not in (Kind.TENSORS, Kind.PIXELS) or known.obstacle:
            return None
        if (rows := catalog.rows(request.indices, len(known.dataset))) is None:
            return None
        with profiled("gather"):
            if known.kind is Kind.PIXELS:
                return self._gather_pixels(worker, known, request, rows, staging)
            if not is_plain_stack(self.settings.collate_fn):
                return None
            index, batch = torch.from_numpy(rows), []
            for tensor in known.dataset.tensors:
                out = staging.empty((len(rows), *tensor.shape[1:]), tensor.dtype)
                batch.append(torch.index_select(tensor, 0, index, out=out))
            return Loaded(batch, len(rows))

    def _gather_pixels(
        self, worker: Worker, known: Known, request: Request, rows: np.ndarray, staging: Staging
    ) -> Loaded | None:
        pixels, labels = known.pixels[rows], known.dataset.targets
        if (
            pixels.ndim == 3
            and torch.is_tensor(labels)
            and (labels.dtype, labels.ndim) == (torch.int64, 1)
        ):
            targets: Any = labels.numpy()[rows]
        else:
            targets = [known.record(row)[1] for row in rows.tolist()]
        batch = ImageBatch(self, worker, request, [known], staging)
        plan, settings = known.plan, self.settings
        # Reseeding and skipping are for each sample.
        goes_singly = plan.is_random and (settings.seeded or settings.on_error == "skip")
        is_simple = plan.draws_in_kernel and len(plan.stages) <= 1
        if goes_singly or not is_simple or known.target_transform is not None:
            size = pixels.shape[2:0:-1]
            targets = targets.tolist() if type(targets) is np.ndarray else targets
            batch.add(known, [(plan, each, size) for each in pixels], targets)
        else:
            batch.add_all(known, pixels, targets)
        return batch.finish()

    def _render(
        self, worker: Worker, catalog: Catalog, request: Request, staging: Staging
    ) -> Loaded | None:
        """For files, and for whatever else has to be looked up index by index."""
        indices = list(request.indices)
        records = [_record(catalog, index) for index in indices]
        known = [*dict.fromkeys(each for each, _, _ in records if each)] or [*self.route.known[:1]]
        if not records or obstacle_among((*known,)):
            return None
        batch = ImageBatch(self, worker, request._replace(indices=indices), known, staging)
        progress, before = kernel.progress(), kernel.progress()[:]
        with profiled("images"), reporting() as report, caching(None), hooks.deferred_images():
            for owner, neighbours in groupby(records, lambda record: record[0]):
                _, sources, targets = zip(*neighbours, strict=True)
                start = batch.offset
                for chunk in self._open(worker, catalog, owner, sources, indices[start:]):
                    batch.add(owner, chunk, targets[batch.offset - start :])
            hooks.finish(None)
        spent = progress.since(before)
        loaded = batch.finish()
        loaded.images, loaded.kernel_seconds = report, sum(spent.values())
        loaded.seconds |= spent
        return loaded

    def _open(
        self, worker: Worker, catalog: Catalog, known: Known | None, sources: Any, indices: Any
    ) -> Iterator[list[Opened]]:
        if known is None:
            return iter([[*sources]])
        if known.kind is Kind.PIXELS:
            return iter([[(known.plan, each, each.shape[1::-1]) for each in sources]])
        progress, verb = kernel.progress(), "downloading" if known.storage else "loading"

        def name_of(offset: int) -> str:
            return catalog.name_of(indices[offset])

        def on_reading(offset: int) -> None:
            worker.between_samples()
            worker.activity = lambda: f"{verb} {name_of(offset + int(progress[Progress.CURRENT]))}"

        return open_files(known, sources, name_of, self.epoch.cache, on_reading)


def _record(catalog: Catalog, index: Any) -> Record:
    try:
        dataset, inner_index = catalog.locate(index)
        known = catalog.known(dataset)
        return (known, *known.record(inner_index)) if known.runs else (known, None, None)
    except Exception as error:
        return None, error, None


def _sample_bytes(known: Known) -> int:
    if known.kind is Kind.TENSORS:
        return sum(tensor[:1].nbytes for tensor in known.dataset.tensors)
    shape, dtype = known.format
    return math.prod(shape) * dtype.itemsize if known.plan.draws_in_kernel else _INLINE_BYTES + 1
