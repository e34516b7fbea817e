"""The memory of arrays and tensors: one frozen copy, which every worker maps copy-on-write."""

import mmap
import os
import tempfile
import types
import weakref
from bisect import bisect_right
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from ..interrupts import SafeLock

_ALIGNMENT = 64  # a copy keeps it, since vectorised sums depend on it
_LEAST_MAPPED_BYTES = 64 << 10
_SPOTS = 251  # prime, so that they do not line up with one column


def address_of(values: np.ndarray) -> int:
    return values.__array_interface__["data"][0]


def array_at(address: int, owner: Any, shape: Any, typestr: str, strides: Any = None) -> np.ndarray:
    """A writable array on memory that `owner` keeps alive."""
    layout = {"data": (address, False), "shape": shape, "typestr": typestr, "strides": strides}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=owner))


def _aligned_copy(data: np.ndarray, address: int) -> np.ndarray:
    room = np.empty(data.size + _ALIGNMENT, np.uint8)
    start = (address - address_of(room)) % _ALIGNMENT
    room[start : start + data.size] = data
    return array_at(address_of(room) + start, room, data.shape, "|u1")


class Arena:
    """A file in memory. It is not in /dev/shm, and takes one descriptor for each mapping."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self._file: Any = os.fdopen(os.memfd_create("threadloader"), "w+b")
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, data: np.ndarray, address: int) -> int:
        start = self._file.tell()
        start += (address - start) % _ALIGNMENT
        self._file.seek(start)
        self._file.write(data.data)
        self._file.flush()
        return start

    def map(self) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


class Memory:
    """A range of the program's memory. Until it is frozen, the loop's edits show in it."""

    def __init__(self, address: int, size: int, owner: Any) -> None:
        self.address, self.size = address, size
        self.data = array_at(address, owner, (size,), "|u1")
        self.is_frozen = self.was_read = False
        self._place: tuple[Arena, int] | None = None
        self._lock = SafeLock()

    def freeze(self, arena: Any = Arena) -> None:
        """Copies it once for all workers. `arena()` gives the place for a large one."""
        with self._lock:
            if self.is_frozen:
                return
            if self.size >= _LEAST_MAPPED_BYTES:
                with suppress(OSError):  # a limit on files, say
                    place = arena()
                    self._place = place, place.add(self.data, self.address)
            self._frozen = self.data if self._place else self.data.copy()
            self.is_frozen = True

    def private(self, mappings: dict[Arena, np.ndarray]) -> np.ndarray:
        """Returns a worker's own bytes. `mappings` has the arenas that it has mapped."""
        self.was_read |= not self.is_frozen
        if self._place is None:
            return _aligned_copy(self._frozen if self.is_frozen else self.data, self.address)
        arena, start = self._place
        if arena not in mappings:
            mappings[arena] = arena.map()
        whole = mappings[arena]
        return array_at(address_of(whole) + start, whole, (self.size,), "|u1")

    def equals(self, private: np.ndarray) -> bool:
        """Whether a worker's bytes can be dropped, since `private` would give them again."""
        if self._place:  # the edits stay in the worker's mapping
            return True
        source = self._frozen if self.is_frozen else self.data
        return xxh3_128_digest(source.data) == xxh3_128_digest(private.data)

    def spots(self) -> bytes:
        """A few runs of bytes, spread over the program's memory."""
        words = self.data[: self.size // 8 * 8].view(np.uint64)
        return words[:: len(words) // _SPOTS | 1].tobytes()


class Mapping(NamedTuple):
    start: int
    is_shared: bool
    offset: int
    path: bytes


class Mappings:
    """What the process has mapped where. Only Linux tells."""

    @cached_property
    def _table(self) -> tuple[list[int], list[list[bytes]]]:
        try:
            rows = [
                line.split(None, 5) for line in Path("/proc/self/maps").read_bytes().split(b"\n")
            ]
        except OSError:
            return [], []
        return [int(row[0].partition(b"-")[0], 16) for row in rows if row], rows

    def at(self, address: int) -> Mapping | None:
        starts, rows = self._table
        if (number := bisect_right(starts, address) - 1) < 0:
            return None
        _, mode, offset, _, _, *path = rows[number]
        return Mapping(starts[number], b"s" in mode, int(offset, 16), b"".join(path))
