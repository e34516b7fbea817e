"""What each thread keeps for its deferred images."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ref

import numpy as np

from ..cache.cache import Cache

# What became of a thread's images, for explain(). A key is one of these and a name.
DECODED, RAN, ASKED = "decoded by", "ran in the kernel", "asked for pixels"
BY_KERNEL = DECODED, "the kernel"
# Files that the cache served, and those of them that needed no decoding.
HITS, SPARED = ("cache", "hits"), ("cache", "spared")
# What a cache could keep and spare, beside all the work on the samples.
PIXEL_BYTES, DECODE_SECONDS = ("cost", "pixel bytes"), ("cost", "decoding")
SAMPLES, SECONDS = ("cost", "samples"), ("cost", "seconds")
Report = Counter[tuple[str, str]]


class _Local(threading.local):
    def __init__(self) -> None:
        self.defers = False  # whether the hooks in Pillow and torchvision act
        self.empty: Callable[..., np.ndarray] = np.empty  # for the tensors of samples
        self.report: Report = Counter()
        self.views = 0  # positive while most of the recent files were each read more than once
        self.recent: list[ref[Any]] = []  # PIL images that may still be deferred
        self.recent_bytes = 0  # of the sources that they may be holding
        self.older: dict[int, ref[Any]] = {}  # those that were left deferred, by their id
        self.stages: dict[type, Any] = {}  # see compose.py
        self.cache: Cache | None = None  # for the files that this thread opens
        self.latest_read: tuple[bytes | None, str | None, bool] = None, None, False  # and if a hit


local = _Local()


@contextmanager
def reporting() -> Iterator[Report]:
    """Within the block, counts what becomes of this thread's images."""
    outer, local.report = local.report, Counter()
    try:
        yield local.report
    finally:
        local.report = outer


@contextmanager
def allocating(empty: Callable[..., np.ndarray]) -> Iterator[None]:
    """Within the block, this thread's tensors take their memory from `empty`."""
    outer, local.empty = local.empty, empty
    try:
        yield
    finally:
        local.empty = outer


@contextmanager
def deferring(defers: bool) -> Iterator[None]:
    """Switches the hooks on or off for this thread."""
    before, local.defers = local.defers, defers
    try:
        yield
    finally:
        local.defers = before


@contextmanager
def caching(cache: Cache | None) -> Iterator[None]:
    """Within the block, the files that this thread opens go through `cache`."""
    before, local.cache = local.cache, cache
    try:
        yield
    finally:
        local.cache, local.latest_read = before, (None, None, False)
