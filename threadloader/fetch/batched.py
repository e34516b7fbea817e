"""The base of the routes on which the kernel writes images straight into the batch."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from ..batches.produced import mark_produced
from ..batches.staging import ImageBuffer, Staging
from ..images.batch import Chunk
from ..images.kernel import Progress
from ..images.local import Report
from ..isolation.current import current
from ..isolation.streams import derive_seed
from .base import Route, Work
from .catalog import Catalog
from .recognition import InnerDataset
from .records import Epoch, Failure, Loaded, Request
from .worker import Worker, part


class Batch(NamedTuple):
    """A request, with its images' memory and its targets. Each part writes only its own rows."""

    request: Request
    images: ImageBuffer
    targets: Any  # a list or a tensor, before target_transform
    failures: list[Failure]  # of the indices that could not be looked up


class Filled(NamedTuple):
    """The result of one part."""

    failures: list[Failure]
    seconds: dict[str, float]
    targets: list[Any] | None = None  # from the part that runs target_transform
    images: Report | None = None


Fill = Callable[[Worker, object, Batch], Filled]  # writes some rows of the images


class BatchedRoute(Route):
    """A route on which the kernel writes whole batches.

    A subclass's `work` finds the targets, and passes them to `_plan` with its fills.
    """

    def __init__(self, epoch: Epoch, catalog: Catalog) -> None:
        super().__init__(epoch, catalog)
        has_init = self.settings.calls_worker_init_fn
        self._collates = self.settings.collate_fn is not default_collate
        self._maps_targets = any(inner.target_transform is not None for inner in catalog.inner)
        self.runs_user_code = self._collates or self._maps_targets or has_init
        writers = [inner.writer for inner in catalog.inner]
        self._is_one_call = all(each.is_one_call for each in writers)
        self.may_hold_gil = self.may_hold_gil or not self._is_one_call
        self._shape, self._dtype = writers[0].format
        # The device can look the values up only if a level means the same in every row.
        tables = {None if each.eraser else each.table.raw.tobytes() for each in writers}
        self._values = writers[0].table.values if len(tables) == 1 and None not in tables else None

    def _plan(
        self, request: Request, targets: Any, failures: list[Failure], fills: Sequence[Fill]
    ) -> Work:
        """Reserves the batch, and returns the parts that fill it."""
        delivery, shape = self.epoch.delivery, (len(request.indices), *self._shape)
        if self._collates:
            batch = Batch(request, delivery.scratch_images(shape, self._dtype), targets, failures)
            staging = self._reserve_staging()
            return Work([part(self._fill_and_collate, batch, fills, staging)])
        images = delivery.reserve_images(shape, self._dtype, self._values)
        batch = Batch(request, images, targets, failures)
        parts = [part(fill, batch) for fill in fills]
        if self._maps_targets:
            parts.append(part(self._map_targets, batch))
        return Work(parts, partial(_finish, batch))

    def _write_rows(
        self, worker: Worker, batch: Batch, inner: InnerDataset, start: int, sources: Any
    ) -> tuple[list[Failure], Progress]:
        """Has the kernel turn `sources`, paths or pixels, into the rows from `start` on."""
        worker.between_samples()
        progress, indices, failures = Progress(), batch.request.indices, []

        def name_of(offset: int) -> str:
            return self.catalog.name_of(indices[start + offset])

        worker.activity = lambda: f"loading {name_of(int(progress[Progress.CURRENT]))}"
        out = batch.images.array()[start : start + len(sources)]
        series, position = batch.request.sample_key(start)
        key = derive_seed(self.epoch.key, series)
        chunk = Chunk(sources, out, name_of, key, position, progress, batch.images.holds_levels)
        for offset, error in inner.writer.write(chunk):
            progress[Progress.CURRENT] = offset
            failures.append(self._skip_or_raise(start + offset, indices[start + offset], error))
        return failures, progress

    def _copy_target(self, target: Any) -> Any:
        """Copies a target, which workers may share and the user's code may edit."""
        if not self.settings.threaded:
            return target
        return target.clone() if isinstance(target, torch.Tensor) else copy.deepcopy(target)

    def _map_targets(self, worker: Worker, _: object, batch: Batch) -> Filled:
        targets, failures, index = list(batch.targets), [], None
        worker.activity = lambda: f"in target_transform for {self.catalog.name_of(index)}"
        for offset, index in enumerate(batch.request.indices):
            worker.reseed(self.epoch, *batch.request.sample_key(offset))
            try:
                transform = self.catalog.locate(index)[0].target_transform
                target = self._copy_target(targets[offset])
                targets[offset] = target if transform is None else transform(target)
            except Exception as error:
                failures.append(self._skip_or_raise(offset, index, error))
        return Filled(failures, {}, targets)

    def _fill_and_collate(
        self, worker: Worker, _: object, batch: Batch, fills: list[Fill], staging: Staging | None
    ) -> Loaded:
        """Makes the whole batch on one worker, and gives its rows to the user's collate_fn."""
        results = [fill(worker, None, batch) for fill in fills]
        if self._maps_targets:
            results.append(self._map_targets(worker, None, batch))
        else:
            results.append(Filled([], {}, [self._copy_target(target) for target in batch.targets]))
        loaded, rows, targets = _merge(batch, results)
        if loaded.size:
            images, samples = batch.images.result(), []
            for row in rows or range(loaded.size):
                inner = self.catalog.locate(batch.request.indices[row])[0]
                samples.append((inner.writer.table.as_sample(images[row]), targets[row]))
            worker.reseed(self.epoch, batch.request.batch_key, "collate")
            loaded.batch, loaded.seconds["collate"] = worker.collate(samples, staging)
        return loaded


def _finish(batch: Batch, results: list[Filled]) -> Loaded:
    """Makes `[images, targets]` as default_collate would."""
    loaded, rows, targets = _merge(batch, results)
    if loaded.size:
        targets = targets if rows is None else [targets[row] for row in rows]
        collated = targets if isinstance(targets, torch.Tensor) else default_collate(targets)
        loaded.batch = [batch.images.result(rows), collated]
        if current.worker_info is not None:  # target_transform may have used a GPU
            loaded.batch = mark_produced(loaded.batch)
    return loaded


def _merge(batch: Batch, results: list[Filled]) -> tuple[Loaded, list[int] | None, Any]:
    """Returns the outcome without its batch, the good rows if some failed, and the targets."""
    failed = {failure.offset: failure for failure in batch.failures}
    loaded, targets, count = Loaded(), batch.targets, len(batch.request.indices)
    for result in results:
        for failure in result.failures:
            failed.setdefault(failure.offset, failure)
        for stage, seconds in result.seconds.items():
            loaded.seconds[stage] = loaded.seconds.get(stage, 0) + seconds
        targets = result.targets or targets
        loaded.images.update(result.images)
    loaded.size, loaded.failures = count - len(failed), [failed[row] for row in sorted(failed)]
    return loaded, [row for row in range(count) if row not in failed] if failed else None, targets
