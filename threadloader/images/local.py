"""What each thread keeps for its deferred images."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import ref

import numpy as np

from ..transforms.operations import Size

# What became of a thread's images, for explain(). A key is one of these and a name.
DECODED, RAN, ASKED = "decoded by", "ran in the kernel", "asked for pixels"
STEPS = "steps"  # with the text of a plan that has run
BY_KERNEL = DECODED, "the kernel"
# Files that the cache served, and those of them that needed no decoding.
HITS, SPARED = ("cache", "hits"), ("cache", "spared")
# What a cache could keep and spare, beside all the work on the samples.
PIXEL_BYTES, DECODE_SECONDS = ("cost", "pixel bytes"), ("cost", "decoding")
SAMPLES, SECONDS = ("cost", "samples"), ("cost", "seconds")
Report = Counter[tuple[str, str]]


class FileCache(Protocol):
    """What opening and loading an image ask of a loader's cache."""

    def read(self, path: str) -> bytes | None:
        """The file's bytes, or None if the caller has to read them itself."""

    def open(self, path: str, pillows_open: Callable[[Any], Any]) -> Any:
        """The file opened from the bytes that `read` gives, or None."""

    def load(self, file: Any, load: Callable[[Any], Any]) -> Any:
        """Stands for `load(file)`, in which Pillow decodes the file."""

    def handle(self, data: bytes, size: Size, reduced: bool = False, stream: Any = None) -> Any:
        """The `opened` of a JPEG's kernel.Options."""


class _Local(threading.local):
    def __init__(self) -> None:
        self.defers = False  # whether the hooks in Pillow and torchvision act
        self.empty: Callable[..., np.ndarray] = np.empty  # for the tensors of samples
        self.report: Report = Counter()
        self.views = 0  # positive while most of the recent files were each read more than once
        self.recent: list[ref[Any]] = []  # PIL images that may still be deferred
        self.recent_bytes = 0  # of the sources that they may be holding
        self.older: dict[int, ref[Any]] = {}  # those that were left deferred, by their id
        self.jpegs: list[tuple[str, Size]] = []  # loaded, and not yet in the report
        self.watches: dict[Any, Any] = {}  # for one batch: see compose.py
        self.cache: FileCache | None = None  # for the files that this thread opens
        self.latest_read: tuple[bytes | None, str | None, bool] = None, None, False  # and if a hit


local = _Local()


@contextmanager
def reporting() -> Iterator[Report]:
    """Within the block, counts what becomes of this thread's images."""
    outer, local.report, local.jpegs = (local.report, local.jpegs), Counter(), []
    try:
        yield local.report
    finally:
        if jpegs := local.jpegs:
            local.report[BY_KERNEL] += len(jpegs)
            local.report[PIXEL_BYTES] += sum(len(mode) * x * y for mode, (x, y) in jpegs)
        local.report, local.jpegs = outer


@contextmanager
def deferring(defers: bool) -> Iterator[None]:
    """Switches the hooks on or off for this thread."""
    before, local.defers = local.defers, defers
    watches, local.watches = local.watches, {}
    try:
        yield
    finally:
        local.defers, local.watches = before, watches


@contextmanager
def caching(cache: FileCache | None) -> Iterator[None]:
    """Within the block, the files that this thread opens go through `cache`."""
    before, local.cache = local.cache, cache
    try:
        yield
    finally:
        local.cache, local.latest_read = before, (None, None, False)
