"""One batch of a known dataset's images and targets, as it is being made."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..batches.produced import mark_produced
from ..batches.staging import ImageBuffer, Staging, is_plain_stack
from ..images.batch import BatchWriter
from ..images.draws import KernelDraws
from ..isolation.current import current
from ..isolation.streams import derive_seed
from .base import Fetcher
from .files import Opened
from .recognition import Known
from .records import Loaded, Request
from .worker import Worker


class ImageBatch:
    def __init__(
        self,
        fetcher: Fetcher,
        worker: Worker,
        request: Request,
        known: list[Known],
        staging: Staging,
    ) -> None:
        self.offset = 0  # in the request, of the next sample
        self._fetcher, self._worker, self._request, self._staging = (
            fetcher,
            worker,
            request,
            staging,
        )
        self._is_stacked = is_plain_stack(fetcher.settings.collate_fn)
        self._images = self._reserve(known)
        self._draws = KernelDraws(worker.scope.streams or current.streams)
        self._writer = BatchWriter(self._images.array, self._draws, self._images.holds_levels)
        self._loaded, self._owners = Loaded(), list[Known]()
        self._targets: Any = []

    def _reserve(self, known: list[Known]) -> ImageBuffer:
        (shape, dtype), count = known[0].format, len(self._request.indices)
        table: Any = known[0].plan.table
        if not self._is_stacked:
            return self._staging.scratch_images((count, *shape), dtype, table.channels_last)
        # The device can look the values up only if a level means the same in every row.
        is_shared = all(each.plan.table is table and not each.plan.eraser for each in known)
        return self._staging.images((count, *shape), dtype, table.values if is_shared else None)

    def add_all(self, known: Known, pixels: np.ndarray, targets: Any) -> None:
        try:
            self._writer.render_all(known.plan, pixels)
        finally:
            self._draws.finish()
        self._owners = [known] * len(pixels)
        if type(targets) is np.ndarray:
            targets = torch.from_numpy(targets) if self._is_stacked else targets.tolist()
        self._targets = targets

    def add(self, known: Any, chunk: Sequence[Opened], targets: Sequence[Any]) -> None:
        """Draws for each sample as its __getitem__ would, and then renders them all."""
        writer, fetcher, transform = self._writer, self._fetcher, known and known.target_transform
        reseeds = fetcher.settings.seeded and known and (known.plan.is_random or transform)
        try:
            for opened, target in zip(chunk, targets, strict=False):
                doing = "loading"
                try:
                    if isinstance(opened, Exception):
                        raise opened
                    if reseeds:
                        self._reseed(known)
                    drawn = writer.draw(*opened)
                    if transform is not None:
                        self._draws.finish()
                        self._name_sample(doing := "in target_transform for")
                        target = transform(target)
                except Exception as error:
                    self._name_sample(doing)
                    index = self._request.indices[self.offset]
                    self._loaded.failures.append(fetcher.skip_or_raise(self.offset, index, error))
                else:
                    writer.add(*drawn)
                    self._targets.append(target)
                    self._owners.append(known)
                self.offset += 1
        finally:
            self._draws.finish()
        if known:
            writer.render(known.plan)

    def _reseed(self, known: Known) -> None:
        epoch, position = self._fetcher.epoch, self._request.sample_key(self.offset)
        if known.target_transform is not None:
            self._worker.reseed(epoch, *position)
        elif known.plan.draws_in_kernel:
            self._draws.seed(derive_seed(epoch.key, *position))
        else:
            self._worker.scope.streams.restart(derive_seed(epoch.key, *position))  # type: ignore[union-attr]

    def _name_sample(self, doing: str) -> None:
        catalog, index = self._fetcher.catalog, self._request.indices[self.offset]
        self._worker.activity = lambda: f"{doing} {catalog.name_of(index)}"

    def finish(self) -> Loaded:
        loaded, worker, fetcher = self._loaded, self._worker, self._fetcher
        loaded.size, targets = self._writer.count, self._targets
        if not loaded.size:
            return loaded
        if self._is_stacked:
            targets = targets if torch.is_tensor(targets) else default_collate((*targets,))  # type: ignore[arg-type]
            loaded.batch = [self._images.result(loaded.size), targets]
            if current.worker_info is not None:  # target_transform may have used a GPU
                loaded.batch = mark_produced(loaded.batch)
            return loaded
        images = self._images.result(loaded.size)
        samples = [
            (known.plan.table.as_sample(image), target)  # type: ignore[union-attr]
            for known, image, target in zip(self._owners, images, targets, strict=True)
        ]
        worker.reseed(fetcher.epoch, self._request.batch_key, "collate")
        staging = self._staging if fetcher.settings.threaded else None
        loaded.batch, loaded.seconds["collate"] = worker.collate(samples, staging)
        return loaded
