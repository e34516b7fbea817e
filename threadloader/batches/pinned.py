"""Pinned memory, which the training thread takes from torch's allocator for workers to fill.

That allocator holds a freed block back until the copies from it have finished, but it is sure to
hear of a copy only from a tensor on the block's own storage. So no block is ever cut up: each
tensor has one to itself.
"""

import bisect
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import zip_longest
from typing import Any

import torch

from .staging import Allocate, Staging
from .structure import map_leaves, pins_itself
from .tensors import copy_into, dense_strides, format_strides, is_host_data, with_type_of

_SMALL_BYTES = 16 << 10  # the training thread copies these about as fast as it reserves them
_RECENT_BATCHES = 16


class PinnedMemory:
    """Allocates pinned blocks, sized by recent batches. Only the training thread calls it."""

    def __init__(self, device: torch.device | None) -> None:
        """`device` is the GPU that the batches go on to, or None if the user gets them pinned."""
        self._device = device
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.recent: deque[list[int]] = deque(maxlen=_RECENT_BATCHES)  # their tensors' sizes

    def take(self, size: int) -> torch.Tensor:
        # Pinning creates a context on the current GPU.
        with nullcontext() if self._device is None else torch.cuda.device(self._device):
            block = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._storages.add(block.untyped_storage())
        return block

    def reserve(self, spare: Allocate, memory_format: torch.memory_format | None) -> Staging:
        """Reserves blocks for a batch like the recent ones. `spare` serves what does not fit."""
        # torch.save writes a tensor's whole storage, so the user gets none that is too long.
        return _PinnedStaging(self, spare, memory_format, exact=self._device is None)

    def blocks_like_recent(self, exact: bool) -> Iterator[torch.Tensor]:
        ranked = [sorted(sizes, reverse=True) for sizes in self.recent.copy()]
        for sizes in zip_longest(*ranked, fillvalue=0):
            size = max(sizes)
            if not exact and sizes.count(size) == 1:  # they vary, and the allocator rounds anyway
                size = 1 << (size - 1).bit_length()
            yield self.take(size)

    def pin(self, batch: Any) -> Any:
        """Copies what the workers have not put into pinned memory."""
        return map_leaves(batch, self._pin_leaf, pins_itself)

    def _pin_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            pinned = leaf.pin_memory() if pins_itself(leaf) else None
            return leaf if pinned is None else pinned
        if not leaf.is_cpu:
            return leaf
        if type(leaf).pin_memory is not torch.Tensor.pin_memory:
            return with_type_of(leaf, leaf.pin_memory())
        if not is_host_data(leaf):  # not all of these can be pinned, and a GPU does not need it
            return with_type_of(leaf, leaf.pin_memory()) if self._device is None else leaf
        if leaf.untyped_storage() in self._storages:
            return leaf
        # Even if the dataset pinned it: it may write there again before the copy has finished.
        return copy_into(self.take(leaf.nbytes), leaf, dense_strides(leaf))


class _PinnedStaging(Staging):
    """Hands out reserved pinned blocks, and records the sizes that the batch needed."""

    def __init__(
        self, pinned: PinnedMemory, spare: Allocate, layout: torch.memory_format | None, exact: bool
    ) -> None:
        super().__init__(spare, layout)
        self._blocks = sorted(pinned.blocks_like_recent(exact), key=len)
        self._addresses = {block.data_ptr() for block in self._blocks}
        self._exact, self._recent = exact, pinned.recent
        self._wanted: list[int] = []
        self._spilled: list[int] = []  # wanted already, but collated into spare memory

    @property
    def wants_copy(self) -> bool:
        return bool(self._spilled and self._blocks) or super().wants_copy

    def _block(self, size: int, exact: bool) -> torch.Tensor:
        self._record_size(size)
        block = self._find(size, exact or self._exact)
        if block is None and exact and size >= _SMALL_BYTES:
            self._spilled.append(size)
        return self._allocate(size) if block is None else block

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_host_data(tensor):
            return super()._copy_tensor(tensor)
        size, storage = tensor.nbytes, tensor.untyped_storage()
        strides = format_strides(tensor.shape, self._memory_format) or dense_strides(tensor)
        fills_storage = size == storage.nbytes() and strides == tensor.stride()
        if fills_storage and storage.data_ptr() in self._addresses:
            return tensor
        if size in self._spilled:
            self._spilled.remove(size)
        else:
            self._record_size(size)
        block = self._find(size, self._exact)
        if block is not None:
            return copy_into(block, tensor, strides)
        if fills_storage:
            return super()._copy_tensor(tensor)
        return copy_into(self._allocate(size), tensor, strides)  # never a part of a block

    def _record_size(self, size: int) -> None:
        if size >= _SMALL_BYTES:
            self._wanted.append(size)
            if len(self._wanted) == 1:
                self._recent.append(self._wanted)

    def _find(self, size: int, exact: bool) -> torch.Tensor | None:
        at = bisect.bisect_left(self._blocks, size, key=len)
        if size < _SMALL_BYTES or at == len(self._blocks):
            return None
        return None if exact and len(self._blocks[at]) != size else self._blocks.pop(at)
