"""The host memory that workers fill for one batch. The training thread reserves it."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..isolation.current import current
from ..isolation.detaching import detached
from .levels import Levels
from .produced import mark_produced
from .tensors import is_strided, lay_out, strides_of, tensor_on, with_type_of

Allocate = Callable[[int], torch.Tensor]  # so many bytes, as a uint8 tensor


@dataclass(eq=False)
class ImageBuffer:
    """A batch of images, shape (N, C, H, W), that several workers fill."""

    allocate: Allocate
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    values: torch.Tensor | None = None  # a lookup table; with it, workers write uint8 levels

    def __post_init__(self) -> None:
        self.holds_levels = self.values is not None
        self._lock = threading.Lock()
        self._made: tuple[torch.Tensor, np.ndarray] | None = None

    def array(self) -> np.ndarray:
        """Returns the memory for workers to write, as unsigned integers of the dtype's width."""
        return self._views()[1]

    def result(self, rows: list[int] | None = None) -> Any:
        """Returns the filled images for `Delivery.send`: all of them, or only `rows`."""
        tensor, array = self._views()
        if rows is not None:
            tensor, kept = self._make(len(rows))
            for position, row in enumerate(rows):
                kept[position] = array[row]
        return tensor if self.values is None else Levels(tensor, self.values, self.channels_last)

    def _views(self) -> tuple[torch.Tensor, np.ndarray]:
        # Memory is taken at first use, so that a batch that only queues need hold none.
        with self._lock:
            if self._made is None:
                self._made = self._make(self.shape[0])
            return self._made

    def _make(self, count: int) -> tuple[torch.Tensor, np.ndarray]:
        dtype = torch.uint8 if self.holds_levels else self.dtype
        shape, width = (count, *self.shape[1:]), dtype.itemsize
        strides = strides_of(shape, (0, 2, 3, 1) if self.channels_last else (0, 1, 2, 3))
        block = self.allocate(math.prod(shape) * width)
        array = np.ndarray(shape, f"u{width}", block.numpy(), 0, [step * width for step in strides])
        return tensor_on(block, dtype, shape, strides), array


class Staging:
    """Memory for a batch of unknown shape, which one worker collates."""

    def __init__(
        self, allocate: Allocate, memory_format: torch.memory_format | None = None
    ) -> None:
        self._allocate = allocate
        self._memory_format = memory_format
        # By address. Holding them keeps any other memory from being given the same one.
        self._storages: dict[int, torch.UntypedStorage] = {}

    @property
    def wants_copy(self) -> bool:
        """Whether `unshare` can spare the training thread a copy of default_collate's batch."""
        return self._memory_format is not None

    def storage(self, size: int) -> torch.UntypedStorage:
        """Returns the memory that stands in for a worker process's shared memory."""
        storage = self._block(size, exact=True).untyped_storage()
        self._storages[storage.data_ptr()] = storage
        return storage

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor for the worker to fill."""
        block = self.block(math.prod(shape) * dtype.itemsize)
        return tensor_on(block, dtype, shape, ())

    def block(self, size: int) -> torch.Tensor:
        """Returns at least `size` bytes."""
        return self._block(size, exact=False)

    def unshare(self, batch: Any) -> Any:
        """Copies what the batch may share with the dataset, as leaving a process
        does. Otherwise a reused scratch array would overwrite batches, and the loop's in-place
        edits would reach the dataset."""
        batch = detached(batch, self._copy)
        self._storages.clear()  # collate_fn's intermediate results
        return batch

    def _block(self, size: int, exact: bool) -> torch.Tensor:
        """Returns `size` bytes, or more unless `exact`."""
        return self._allocate(size)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_strided(tensor) and tensor.is_cpu and not tensor.requires_grad:
            return self._copy_tensor(tensor)
        return tensor

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        laid_out = lay_out(tensor, self._memory_format)
        if laid_out is not tensor:
            return laid_out
        if type(tensor) is torch.Tensor and tensor.untyped_storage().data_ptr() in self._storages:
            return tensor
        return with_type_of(tensor, tensor.clone())


def collate_into(staging: Staging | None, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    """Calls `collate_fn`. With `staging`, the result is for `Delivery.send` on another thread, and
    shares no host memory with the dataset."""
    # A collate_fn takes no output argument, but asks torch for shared memory in a worker.
    outer, current.new_storage = current.new_storage, staging.storage if staging else None
    try:
        batch = collate_fn(samples)
        if staging and (collate_fn is not default_collate or staging.wants_copy):
            batch = staging.unshare(batch)
        return mark_produced(batch) if staging else batch
    finally:
        current.new_storage = outer
