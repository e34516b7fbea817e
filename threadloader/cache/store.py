"""One block of memory that is filled from its start, and the index of what lies in it."""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..interrupts import SafeLock

# What the index takes for an entry: its key, its record, and its slot while the dict is growing.
ENTRY_BYTES = 272

_HUGE_PAGE = 2 << 20
_RECORD = struct.Struct("q16sqIQQII")  # a Label, the offset, and the shape with zeros for no axis

Shape = tuple[int, ...]  # (bytes,) of a file, or (height, width, channels) of pixels


class Label(NamedTuple):
    """Identifies the version of the file that an entry was made from."""

    stamp: int  # the hash of the file's size, times and inode; 0 if those prove nothing
    digest: bytes  # of its contents
    head: int = 0  # the hash of the instructions that have run on the pixels
    head_length: int = 0  # in bytes


class Entry(NamedTuple):
    stamp: int
    digest: bytes
    head: int
    head_length: int
    data: np.ndarray  # read-only


class Store:
    """A thread-safe, append-only store of arrays.

    Memory is written once and never reused, so readers need no lock.
    """

    def __init__(self, bound: int) -> None:
        self.memory = np.empty(bound, np.uint8)  # the system backs a page when it is first written
        self.stale = 0  # bytes that no entry refers to any more
        self.beside = 0  # bytes that are kept elsewhere, and count towards the bound
        self._readable = self.memory.data.toreadonly()
        self._capacity = bound - min(_HUGE_PAGE, bound // 32)  # the last page is resident in full
        self._end = 0
        # Records are bytes and not tuples: smaller, and the garbage collector never visits them.
        self._index: dict[int, bytes] = {}
        self._count = 0
        self._lock = SafeLock()

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: int) -> bool:
        return key in self._index

    @property
    def used(self) -> int:
        return self._end + self._count * ENTRY_BYTES + self.beside

    @property
    def room(self) -> int:
        """The size of the largest entry that still fits."""
        return self._capacity - self.used - ENTRY_BYTES

    def find(self, key: int) -> Entry | None:
        if (record := self._index.get(key)) is None:
            return None
        stamp, digest, head, head_length, offset, rows, columns, channels = _RECORD.unpack(record)
        shape = (rows, columns, channels) if channels else rows
        data = np.ndarray(shape, np.uint8, self._readable, offset)
        return Entry(stamp, digest, head, head_length, data)

    def add(
        self, key: int, label: Label, shape: Shape, write: Callable[[np.ndarray], object]
    ) -> np.ndarray | None:
        """Has `write` fill a new entry, and only then publishes it. None if it does not fit."""
        size = math.prod(shape)
        with self._lock:
            if size > self.room:
                return None
            offset, self._end, self._count = self._end, self._end + size, self._count + 1
            self.stale += size + ENTRY_BYTES  # for good, if `write` fails
        write(np.ndarray(shape, np.uint8, self.memory, offset))
        record = _RECORD.pack(*label, offset, *(*shape, 0, 0)[:3])
        with self._lock:
            self._discard(key)
            self._index[key] = record
            self.stale -= size + ENTRY_BYTES
        return np.ndarray(shape, np.uint8, self._readable, offset)

    def restamp(self, key: int, digest: bytes, stamp: int) -> None:
        """Notes that a file has another stamp, but the same contents."""
        with self._lock:
            if (record := self._index.get(key)) and (old := _RECORD.unpack(record))[1] == digest:
                self._index[key] = _RECORD.pack(stamp, *old[1:])

    def discard(self, key: int) -> None:
        with self._lock:
            self._discard(key)

    def _discard(self, key: int) -> None:
        if entry := self.find(key):
            del self._index[key]
            self.stale += entry.data.size + ENTRY_BYTES
