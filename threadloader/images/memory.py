"""Recycles the memory of samples' tensors.

A batch's samples are freed together, so malloc hands their pages back to the system, and taking
fresh ones for the next batch costs a sixth of a photo's time.
"""

import math
from collections import defaultdict
from weakref import ref

import numpy as np

_SMALL_BYTES = 128 << 10  # malloc recycles these by itself


class _Lease(ref):
    """A weak reference to an array that is in use, with the block that it lies in."""

    __slots__ = ("block",)
    __hash__ = object.__hash__  # an array has none
    block: memoryview


class SampleMemory:
    """A thread-safe pool of arrays. It never holds more than was once in use at one time."""

    def __init__(self) -> None:
        self._leases: set[_Lease] = set()
        self._ended: defaultdict[int, list[_Lease]] = defaultdict(list)  # by the block's size

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """As np.empty. The memory is reused when every array and tensor on it is gone."""
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < _SMALL_BYTES:
            return np.empty(shape, dtype)
        size += -size % (1 << size.bit_length() - 3)  # so that similar sizes share blocks
        ended = self._ended[size]
        try:
            lease = ended.pop()
        except IndexError:
            block = np.empty(size, np.uint8).data
        else:
            block = lease.block
            self._leases.remove(lease)
        array = np.frombuffer(block, dtype, count)  # every view of it keeps this very array alive
        lease = _Lease(array, ended.append)
        lease.block = block
        self._leases.add(lease)
        return array.reshape(shape)
