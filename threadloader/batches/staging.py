"""The host memory that workers fill for one batch. The training thread reserves it."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .structure import map_leaves

Allocate = Callable[[int], torch.Tensor]  # so many bytes, as a uint8 tensor


class ImageBuffer:
    """A batch of images, shape (N, C, H, W), that several workers fill."""

    # True where workers write the bare levels as uint8, and the device looks their values up.
    holds_levels = False

    def __init__(
        self, allocate: Allocate, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool
    ) -> None:
        self._allocate = allocate
        self._shape = shape
        self._dtype = dtype
        self._channels_last = channels_last
        self._lock = threading.Lock()
        self._made: tuple[torch.Tensor, np.ndarray] | None = None

    def array(self) -> np.ndarray:
        """For workers: the values as unsigned integers of their width."""
        return self._views()[1]

    def result(self, rows: list[int] | None = None) -> Any:
        """For the training thread: what `Delivery.send` takes, of all rows or of some."""
        tensor = self._views()[0]
        return tensor if rows is None else tensor[rows]

    def _views(self) -> tuple[torch.Tensor, np.ndarray]:
        # Memory is taken when work starts, so that a batch that only queues holds none.
        with self._lock:
            if self._made is None:
                count, channels, height, width = self._shape
                raw = self._allocate(math.prod(self._shape) * self._dtype.itemsize)
                typed, integers = (
                    raw.view(self._dtype),
                    raw.numpy().view(f"u{self._dtype.itemsize}"),
                )
                if self._channels_last:
                    shape, order = (count, height, width, channels), (0, 3, 1, 2)
                else:
                    shape, order = (count, channels, height, width), (0, 1, 2, 3)
                tensor = typed.view(shape).permute(order).detach()
                self._made = tensor, integers.reshape(shape).transpose(order)
            return self._made


class Staging:
    """Memory for a batch of unknown shape, which one worker collates."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._addresses: set[int] = set()

    def storage(self, size: int) -> torch.UntypedStorage:
        """For the worker: what it gets where a worker process would get shared memory."""
        storage = self._allocate(size).untyped_storage()
        self._addresses.add(storage.data_ptr())
        return storage

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """For the worker: a tensor to fill."""
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return self._allocate(size).view(dtype).view(shape)

    def keep(self, batch: Any) -> Any:
        """For the worker: copies what the batch may share with the dataset, as leaving a process
        does. Otherwise a reused scratch array would overwrite batches, and the loop's in-place
        edits would reach the dataset."""
        copies: dict[int, tuple[Any, Any]] = {}

        def own(leaf: Any) -> Any:
            if id(leaf) not in copies:
                copies[id(leaf)] = leaf, self._copy(leaf)
            return copies[id(leaf)][1]

        return map_leaves(batch, own)

    def _copy(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy("K")
        if not isinstance(leaf, torch.Tensor) or not leaf.is_cpu or leaf.requires_grad:
            return leaf
        if leaf.layout is not torch.strided or leaf.is_nested:
            return leaf
        if type(leaf) is torch.Tensor and leaf.untyped_storage().data_ptr() in self._addresses:
            return leaf
        twin = leaf.clone()
        vars(twin).update(vars(leaf))
        return twin
