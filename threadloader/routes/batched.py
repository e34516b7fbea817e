"""What the two routes share that have the kernel write whole batches of images in place."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate

from ..batches.staging import ImageBuffer, Staging
from ..isolation.streams import derive_seed
from ..vision.kernel import Progress
from ..vision.rows import Chunk, RowMaker
from .base import Epoch, Failure, Loaded, Request, Route, Work, name_sample
from .catalog import Catalog
from .leaves import Leaf
from .python import may_skip
from .worker import Worker, part


@dataclass
class Batch:
    """One batch on its way. Each part writes only its own rows."""

    request: Request
    indices: Sequence[Any]
    images: ImageBuffer
    key: int
    targets: Any = None
    failures: list[Failure] = field(default_factory=list)


Fill = Callable[[Worker], dict[str, float]]  # fills some rows, and returns seconds by stage


def maker_of(leaf: Leaf) -> RowMaker:
    assert leaf.row_maker is not None
    return leaf.row_maker


def _own(target: Any) -> Any:
    """Targets come from the training thread's dataset, which the user's code must not edit."""
    return target.clone() if isinstance(target, torch.Tensor) else copy.deepcopy(target)


class BatchedRoute(Route):
    def __init__(self, epoch: Epoch, catalog: Catalog, collate_fn: Any, has_init: bool) -> None:
        self._epoch = epoch
        self._catalog = catalog
        self._collates = collate_fn is not default_collate
        self._maps_targets = any(leaf.target_transform is not None for leaf in catalog.leaves)
        self._settings = catalog.settings() if has_init else None
        self.runs_user_code = self._collates or self._maps_targets or has_init
        makers = [maker_of(leaf) for leaf in catalog.leaves]
        self.may_hold_gil = self.may_hold_gil or not all(each.is_one_call for each in makers)
        self._shape, self._dtype = makers[0].format
        # The device can look the values up only if a level means the same in every row.
        tables = {None if each.eraser else each.tone.table.tobytes() for each in makers}
        self._values = makers[0].tone.values if len(tables) == 1 and None not in tables else None

    def begin(self, worker: Worker) -> None:
        if self._maps_targets or self._settings:
            worker.source = Catalog(worker.dataset)
        if self._settings and worker.source.settings() != self._settings:
            raise RuntimeError(
                "worker_init_fn changed the dataset's samples or transform, which the native route "
                "reads once for all workers. Pass native=False."
            )

    def work(self, request: Request) -> Work:
        indices, delivery = list(request.indices), self._epoch.delivery
        shape = (len(indices), *self._shape)
        if self._collates:
            images = delivery.scratch_images(shape, self._dtype)
        else:
            images = delivery.reserve_images(shape, self._dtype, self._values)
        batch = Batch(request, indices, images, derive_seed(self._epoch.key, request.number))
        fills = self._divide(batch)
        if self._collates:
            staging = delivery.reserve() if self._epoch.threaded else None
            return Work([part(self._for_collate_fn, batch, fills, staging, worker=request.worker)])
        parts = [part(fill) for fill in fills]
        if self._maps_targets:
            parts.append(part(self._map_targets, batch, worker=request.worker))
        return Work(parts, partial(self._finish, batch))

    def _divide(self, batch: Batch) -> list[Fill]:
        """Sets `batch.targets`, and returns the pieces of work that fill its images."""
        raise NotImplementedError

    def _make_rows(
        self, worker: Worker, batch: Batch, leaf: Leaf, start: int, sources: Any
    ) -> Progress:
        worker.check_stopping()
        progress = Progress()

        def name_of(offset: int) -> str:
            return self._name(batch.indices[start + offset])

        worker.doing = lambda: f"loading {name_of(int(progress[Progress.CURRENT]))}"
        out = batch.images.array()[start : start + len(sources)]
        chunk = Chunk(sources, out, name_of, batch.key, start, progress, batch.images.holds_levels)
        for offset, error in maker_of(leaf).make(chunk):
            progress[Progress.CURRENT] = offset
            self._fail(batch, start + offset, error)
        return progress

    def _name(self, index: Any) -> str:
        return name_sample(index, self._catalog.path_of(index))

    def _fail(self, batch: Batch, offset: int, error: Exception) -> None:
        if not may_skip(self._epoch, error):
            raise error
        index = batch.indices[offset]
        batch.failures.append(Failure(offset, index, self._catalog.path_of(index), error))

    def _map_targets(self, worker: Worker, batch: Batch) -> dict[str, float]:
        index = None
        worker.doing = lambda: f"in target_transform for {self._name(index)}"
        for offset, index in enumerate(batch.indices):
            if self._epoch.seeded:
                worker.reseed(self._epoch, batch.request.number, offset)
            try:
                transform = worker.source.locate(index)[0].target_transform
                target = _own(batch.targets[offset])
                batch.targets[offset] = target if transform is None else transform(target)
            except Exception as error:
                self._fail(batch, offset, error)
        return {}

    def _tally(
        self, batch: Batch, seconds: list[dict[str, float]]
    ) -> tuple[Loaded, list[int] | None]:
        """The outcome without its batch, and the rows that are left if some failed."""
        total: dict[str, float] = {}
        for each in seconds:
            total.update({stage: total.get(stage, 0) + spent for stage, spent in each.items()})
        # In reverse, so that a sample's first failure is the one that stays.
        failed = {failure.offset: failure for failure in reversed(batch.failures)}
        failures = [failed[offset] for offset in sorted(failed)]
        loaded = Loaded(None, len(batch.indices) - len(failed), failures, total)
        return loaded, [r for r in range(len(batch.indices)) if r not in failed] if failed else None

    def _finish(self, batch: Batch, seconds: list[dict[str, float]]) -> Loaded:
        loaded, rows = self._tally(batch, seconds)
        if loaded.size:
            targets = batch.targets if rows is None else [batch.targets[row] for row in rows]
            collated = targets if isinstance(targets, torch.Tensor) else default_collate(targets)
            loaded.batch = [batch.images.result(rows), collated]
        return loaded

    def _for_collate_fn(
        self, worker: Worker, batch: Batch, fills: list[Fill], staging: Staging | None
    ) -> Loaded:
        seconds = [fill(worker) for fill in fills]
        if self._maps_targets:
            self._map_targets(worker, batch)
        else:
            batch.targets = [_own(target) for target in batch.targets]
        loaded, rows = self._tally(batch, seconds)
        if loaded.size:
            images = batch.images.result()
            samples = [
                (self._as_sample(images[row], batch.indices[row]), batch.targets[row])
                for row in rows or range(len(batch.indices))
            ]
            if self._epoch.seeded:
                worker.reseed(self._epoch, batch.request.number, "collate")
            worker.collate(samples, loaded, staging)
        return loaded

    def _as_sample(self, image: torch.Tensor, index: Any) -> torch.Tensor:
        return maker_of(self._catalog.locate(index)[0]).tone.as_sample(image)
