"""Finds who owns an array's memory, and whether forked processes would share it."""

from bisect import bisect_right
from functools import cached_property
from pathlib import Path

import numpy as np


def root_of(values: np.ndarray) -> np.ndarray:
    """Returns the array of which this one is a view, or the array itself."""
    while isinstance(values.base, np.ndarray):
        values = values.base
    return values


def owner_of(root: np.ndarray) -> object:
    """Returns the object that lends an array its memory, or None if the array owns it."""
    return root.base.obj if isinstance(root.base, memoryview) else root.base


class SharedMappings:
    """The address ranges that are mapped as shared memory. Only Linux tells them."""

    @cached_property
    def _edges(self) -> list[int] | None:
        try:
            lines = Path("/proc/self/maps").read_bytes().splitlines()
        except OSError:
            return None
        spans = (line.split(None, 2) for line in lines)
        return [int(e, 16) for span, mode, _ in spans if b"s" in mode for e in span.split(b"-")]

    def hold(self, address: int, if_unknown: bool) -> bool:
        if self._edges is None:
            return if_unknown
        return bisect_right(self._edges, address) % 2 == 1
