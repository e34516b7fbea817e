"""The host memory that workers fill for one batch. The training thread reserves it."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate

from ..isolation.current import current
from ..isolation.detaching import detached
from .levels import Levels
from .produced import mark_produced
from .tensors import is_strided, lay_out, strides_of, tensor_on, with_type_of

Allocate = Callable[[int], torch.Tensor]  # so many bytes, as a uint8 tensor


class ImageBuffer:
    """A batch of images, shape (N, C, H, W), for the kernel to fill."""

    def __init__(
        self,
        allocate: Allocate,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        channels_last: bool,
        values: torch.Tensor | None = None,
    ) -> None:
        """With `values`, a lookup table of shape (C, 256), it holds uint8 levels."""
        self._allocate, self._shape, self._dtype = allocate, shape, dtype
        self._channels_last, self._values = channels_last, values
        self.holds_levels = values is not None
        self._tensor, self.array = self._make(shape[0])  # the array has unsigned integers

    def result(self, count: int) -> Any:
        """Returns the first `count` images, for `Delivery.send`."""
        tensor = self._tensor
        if count < len(self.array):
            tensor, kept = self._make(count)
            kept[:] = self.array[:count]
        return tensor if self._values is None else Levels(tensor, self._values, self._channels_last)

    def _make(self, count: int) -> tuple[torch.Tensor, np.ndarray]:
        dtype = torch.uint8 if self.holds_levels else self._dtype
        shape, width = (count, *self._shape[1:]), dtype.itemsize
        strides = strides_of(shape, (0, 2, 3, 1) if self._channels_last else (0, 1, 2, 3))
        block = self._allocate(math.prod(shape) * width)
        array = np.ndarray(shape, f"u{width}", block.numpy(), 0, [step * width for step in strides])
        return tensor_on(block, dtype, shape, strides), array


class Staging:
    """Memory for a batch of unknown shape, which one worker makes."""

    images_channels_last = False
    sends_levels = False  # whether the device looks up the values of images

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

    def stack(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns the tensor that default_collate would stack into."""
        storage = self.storage(math.prod(shape) * dtype.itemsize)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, ())

    def images(
        self, shape: tuple[int, ...], dtype: torch.dtype, values: torch.Tensor | None
    ) -> ImageBuffer:
        """`values` is the images' lookup table, if they share one."""
        values = values if self.sends_levels and dtype.itemsize > 1 else None
        return ImageBuffer(self.block, shape, dtype, self.images_channels_last, values)

    def scratch_images(
        self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool
    ) -> ImageBuffer:
        """Plain host memory, for images that a collate_fn is yet to work on."""
        return ImageBuffer(self._allocate, shape, dtype, channels_last)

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


def is_plain_stack(collate_fn: Any) -> bool:
    """Whether it is default_collate, and the program has not changed what that makes of tensors."""
    if collate_fn is not default_collate:
        return False
    helpers = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    return not getattr(helpers, "_TORCHFUNCTION_SUBCLASS", False) and all(
        function is collate.collate_tensor_fn
        for kind, function in [*collate.default_collate_fn_map.items()]
        if isinstance(kind, type) and issubclass(kind, torch.Tensor)
    )


def collate_into(
    staging: Staging | None,
    collate_fn: Callable[[Any], Any],
    samples: Any,
    is_default: bool = False,
) -> Any:
    """Calls `collate_fn`. With `staging`, the result is for `Delivery.send` on another thread, and
    shares no host memory with the dataset."""
    # A collate_fn takes no output argument, but asks torch for shared memory in a worker.
    outer, current.new_storage = current.new_storage, staging.storage if staging else None
    try:
        batch = collate_fn(samples)
        if staging and (not (is_default or is_plain_stack(collate_fn)) or staging.wants_copy):
            batch = staging.unshare(batch)
        return mark_produced(batch) if staging else batch
    finally:
        current.new_storage = outer
