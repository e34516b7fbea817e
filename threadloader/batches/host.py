"""Recycles big blocks of host memory, since fresh pages cost about as much as filling them."""

import weakref
from collections import deque

import numpy as np
import torch

_ALIGNMENT = 64
_SMALL_BYTES = 256 << 10  # malloc recycles these by itself
_SPARE_BLOCKS = 4


class HostMemory:
    """A thread-safe pool of blocks. It never waits for one: the user may keep every batch."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_SPARE_BLOCKS)

    def take(self, size: int) -> torch.Tensor:
        """Returns `size` bytes, recycled when every array and tensor that shares them is gone."""
        if size < _SMALL_BYTES:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        block = self._find(size)
        # Views and tensors keep this very array alive. A slice of the block they would bypass.
        lease = np.frombuffer(block.data[:size], np.uint8)
        weakref.finalize(lease, self._spare.append, block).atexit = False
        return torch.from_numpy(lease)

    def clear(self) -> None:
        self._spare.clear()

    def _find(self, size: int) -> np.ndarray:
        for _ in range(_SPARE_BLOCKS):
            try:
                block = self._spare.pop()
            except IndexError:
                break
            if size <= len(block) <= 2 * size:
                return block
            self._spare.appendleft(block)
        block = np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        return block[start : start + size]
