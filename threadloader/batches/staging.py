"""The host memory that workers fill for one batch. The training thread reserves it."""

import copy
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from .levels import Levels
from .structure import is_plain_record, map_leaves, moves_itself, pins_itself, shallow_copy
from .tensors import dressed_as, is_strided, lay_out, strides_of, tensor_on

Allocate = Callable[[int], torch.Tensor]  # so many bytes, as a uint8 tensor

_RECORD_DEPTH = 2  # objects further in are more likely the dataset's machinery than its samples


class ImageBuffer:
    """A batch of images, shape (N, C, H, W), that several workers fill."""

    def __init__(
        self,
        allocate: Allocate,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        channels_last: bool,
        values: torch.Tensor | None = None,
    ) -> None:
        """With `values`, workers write bare levels as uint8, which the device looks up in them."""
        self.holds_levels = values is not None
        self._allocate = allocate
        self._shape = shape
        self._dtype = torch.uint8 if self.holds_levels else dtype
        self._channels_last = channels_last
        self._values = values
        self._lock = threading.Lock()
        self._made: tuple[torch.Tensor, np.ndarray] | None = None

    def array(self) -> np.ndarray:
        """For workers: the values as unsigned integers of their width."""
        return self._views()[1]

    def result(self, rows: list[int] | None = None) -> Any:
        """For the training thread: what `Delivery.send` takes, of all rows or of some."""
        tensor, array = self._views()
        if rows is not None:
            tensor, kept = self._make(len(rows))
            for position, row in enumerate(rows):
                kept[position] = array[row]
        if self._values is None:
            return tensor
        return Levels(tensor, self._values, self._channels_last)

    def _views(self) -> tuple[torch.Tensor, np.ndarray]:
        # Memory is taken at first use, so that a batch that only queues need hold none.
        with self._lock:
            if self._made is None:
                self._made = self._make(self._shape[0])
            return self._made

    def _make(self, count: int) -> tuple[torch.Tensor, np.ndarray]:
        shape, width = (count, *self._shape[1:]), self._dtype.itemsize
        strides = strides_of(shape, (0, 2, 3, 1) if self._channels_last else (0, 1, 2, 3))
        block = self._allocate(math.prod(shape) * width)
        array = np.ndarray(shape, f"u{width}", block.numpy(), 0, [step * width for step in strides])
        return tensor_on(block, self._dtype, shape, strides), array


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
    def needs_keep(self) -> bool:
        """Whether `keep` can spare the training thread a copy of default_collate's own batch."""
        return self._memory_format is not None

    def storage(self, size: int) -> torch.UntypedStorage:
        """For the worker: what it gets where a worker process would get shared memory."""
        storage = self._whole_block(size).untyped_storage()
        self._storages[storage.data_ptr()] = storage
        return storage

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """For the worker: a tensor to fill."""
        block = self._block(math.prod(shape) * dtype.itemsize)
        return tensor_on(block, dtype, shape, ())

    def keep(self, batch: Any) -> Any:
        """For the worker: copies what the batch may share with the dataset, as leaving a process
        does. Otherwise a reused scratch array would overwrite batches, and the loop's in-place
        edits would reach the dataset."""
        batch = map_leaves(batch, partial(self._own, {}, _RECORD_DEPTH))
        self._storages.clear()  # collate_fn's intermediate results
        return batch

    def _own(self, copies: dict[int, tuple[Any, Any]], depth: int, leaf: Any) -> Any:
        if id(leaf) in copies:
            return copies[id(leaf)][1]
        if depth and is_plain_record(leaf):
            # One that cannot be taken apart still arrives, as it is.
            with suppress(TypeError, RecursionError):
                twin = copy.copy(leaf)
                copies[id(leaf)] = leaf, twin
                vars(twin).update(map_leaves(vars(leaf), partial(self._own, copies, depth - 1)))
                return twin
        copies[id(leaf)] = leaf, self._copy(leaf)
        return copies[id(leaf)][1]

    def _whole_block(self, size: int) -> torch.Tensor:
        """Exactly so many bytes."""
        return self._allocate(size)

    def _block(self, size: int) -> torch.Tensor:
        """At least so many bytes."""
        return self._allocate(size)

    def _copy(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy("K")
        if not isinstance(leaf, torch.Tensor):
            # Such methods often work in place, and the object may be the dataset's own.
            return shallow_copy(leaf) if moves_itself(leaf) or pins_itself(leaf) else leaf
        if is_strided(leaf) and leaf.is_cpu and not leaf.requires_grad:
            return self._copy_tensor(leaf)
        return leaf

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        laid_out = lay_out(tensor, self._memory_format)
        if laid_out is not tensor:
            return laid_out
        if type(tensor) is torch.Tensor and tensor.untyped_storage().data_ptr() in self._storages:
            return tensor
        return dressed_as(tensor, tensor.clone())
