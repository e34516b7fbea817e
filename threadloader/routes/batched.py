"""What the two routes share that have the kernel write whole batches of images in place."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate

from ..batches.staging import ImageBuffer, Staging
from ..isolation.streams import derive_seed
from ..vision.kernel import Recipe
from ..vision.operations import assemble
from ..vision.stages import KernelPass
from ..vision.tone import IDENTITY_TABLE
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


def pass_of(leaf: Leaf) -> KernelPass:
    only = leaf.plan.single_pass
    assert only is not None
    return only


def sample_format(leaf: Leaf) -> tuple[tuple[int, int, int], torch.dtype] | None:
    """The shape and dtype of every image of the leaf, if one pass of the kernel makes them."""
    only = leaf.plan.single_pass
    if only is None or leaf.options.exif_orientation:
        return None
    size = None if leaf.pixels is None else (leaf.pixels.shape[2], leaf.pixels.shape[1])
    size = only.size_after(size)
    return size and ((only.tone.channels, size[1], size[0]), only.tone.values.dtype)


class BatchedRoute(Route):
    def __init__(self, epoch: Epoch, catalog: Catalog, collate_fn: Any, has_init: bool) -> None:
        self._epoch = epoch
        self._catalog = catalog
        self._collates = collate_fn is not default_collate
        self._maps_targets = any(leaf.target_transform is not None for leaf in catalog.leaves)
        self._settings = catalog.settings() if has_init else None
        self.runs_user_code = self._collates or self._maps_targets or has_init
        described = sample_format(catalog.leaves[0])
        assert described is not None
        self._shape, self._dtype = described
        tones = [pass_of(leaf).tone for leaf in catalog.leaves]
        alike = all(tone.table.tobytes() == tones[0].table.tobytes() for tone in tones)
        self._values = tones[0].values if alike else None
        self._programs = {leaf: assemble(pass_of(leaf).program()) for leaf in catalog.leaves}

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

    def _recipe(self, leaf: Leaf, batch: Batch) -> Recipe:
        table = IDENTITY_TABLE if batch.images.holds_levels else pass_of(leaf).tone.table
        return Recipe(self._programs[leaf], table, leaf.options.reduced_decode)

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
                if transform is not None:
                    batch.targets[offset] = transform(batch.targets[offset])
            except Exception as error:
                self._fail(batch, offset, error)
        return {}

    def _tally(
        self, batch: Batch, seconds: list[dict[str, float]]
    ) -> tuple[Loaded, list[int] | None]:
        """The outcome without its batch, and the rows that are left if some failed."""
        total: Counter[str] = Counter()
        for each in seconds:
            total.update(each)
        # In reverse, so that a sample's first failure is the one that stays.
        failed = {failure.offset: failure for failure in reversed(batch.failures)}
        failures = [failed[offset] for offset in sorted(failed)]
        loaded = Loaded(None, len(batch.indices) - len(failed), failures, dict(total))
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
        return pass_of(self._catalog.locate(index)[0]).tone.as_sample(image)
