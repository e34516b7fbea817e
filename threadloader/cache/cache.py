"""A loader's cache: what it admits, and when it starts over.

It fills once and evicts nothing. Under shuffled epochs that hits in proportion to its size, where
evicting the least recently used would drop most entries before their next turn.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median_low

import numpy as np

from ..interrupts import SafeLock
from .sizes import format_size
from .store import ENTRY_BYTES, Entry, Label, Shape, Store

_REFUSALS_WHEN_FULL = 32  # in a row
_MOST_STALE = 0.25  # the share of a full cache that may be out of date
_MARGIN = 1.05  # on the mean size of the files that are yet to come
# About what a core takes to decode a file. Only a read that takes longer counts as slow.
_SECONDS_A_FILE, _SECONDS_A_BYTE = 1e-3, 1e-8


class Cache:
    """A bounded, thread-safe map from files to their bytes or pixels.

    The counts behind its choices may lose an update, which does no harm.
    """

    def __init__(self, bound: int = 0) -> None:
        self.bound = bound
        self._store: Store | None = None
        self._old_memory: Callable[[], object] = lambda: None
        self._lock = SafeLock()
        self._files, self._recipe = 0, object()
        self._refusals = self._choices = self._least_bytes = 0
        self.has_refused = False  # since it was last empty
        self._slowness: deque[float] = deque(maxlen=15)
        self._listings: dict[str, np.ndarray] = {}
        self._listing_locks: dict[str, threading.Lock] = {}
        self._listed_bytes = 0

    @property
    def used(self) -> int:
        """The bytes in use, including the index."""
        return 0 if (store := self._store) is None else store.used

    @property
    def is_full(self) -> bool:
        """Whether it has so little room that further files need not be offered."""
        return self._refusals >= _REFUSALS_WHEN_FULL

    def begin_epoch(self, files: int, recipe: object) -> None:
        """Prepares for an epoch over that many files.

        `files` is 0 if their number is unknown. Another `recipe` outdates every entry.
        """
        if recipe != self._recipe:
            self.clear()
        self._files, self._recipe = files, recipe
        self._forget_listings()
        self._open()

    def clear(self) -> None:
        """Drops every entry. The memory returns to the system once no worker is reading it."""
        with self._lock:
            if self._store is not None:
                self._old_memory = weakref.ref(self._store.memory)
            self._store, self._refusals, self._choices, self._least_bytes = None, 0, 0, 0
            self.has_refused = False
            self._forget_listings()

    def resize(self, bound: int) -> None:
        if bound != self.bound:
            self.bound = bound
            self.clear()

    def _open(self) -> Store | None:
        """Returns the store, which is allocated at first use.

        None while a cleared store is still in use: the two together could pass the bound.
        """
        with self._lock:
            if self._store is None and self._old_memory() is None:
                try:
                    self._store = Store(self.bound)
                except MemoryError:
                    size = format_size(self.bound)
                    raise MemoryError(f"cannot reserve {size} for the cache") from None
            return self._store

    def has(self, key: int) -> bool:
        return (store := self._store) is not None and key in store

    def find(self, key: int) -> Entry | None:
        return None if (store := self._store) is None else store.find(key)

    def restamp(self, key: int, digest: bytes, stamp: int) -> None:
        if (store := self._store) is not None:
            store.restamp(key, digest, stamp)

    def discard(self, key: int) -> None:
        if (store := self._store) is not None:
            store.discard(key)
        self._refusals = 0

    def add(
        self, key: int, label: Label, shape: Shape, write: Callable[[np.ndarray], object]
    ) -> np.ndarray | None:
        """Has `write` fill a new entry if there is room, and returns its contents."""
        if (store := self._open()) is None:
            return None
        if (data := store.add(key, label, shape, write)) is not None:
            self._refusals = 0
            return data
        with self._lock:
            self._refusals, self.has_refused = self._refusals + 1, True
            if store is self._store and store.stale > _MOST_STALE * store.used:
                self.clear()
        return None

    def listing(self, folder: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns a folder's listing, for which `make` is called once an epoch."""
        listings = self._listings
        if folder not in listings:
            with self._listing_locks.setdefault(folder, threading.Lock()):
                if folder not in listings:
                    listings[folder] = make()
                    self._listed_bytes += listings[folder].nbytes + 2 * ENTRY_BYTES
                    if (store := self._store) is not None:
                        store.beside = max(store.beside, self._listed_bytes)
        return listings[folder]

    def _forget_listings(self) -> None:
        self._listings, self._listing_locks, self._listed_bytes = {}, {}, 0

    def note_read(self, size: int, seconds: float) -> None:
        self._slowness.append(seconds / (_SECONDS_A_FILE + _SECONDS_A_BYTE * size))

    @property
    def slowness(self) -> float:
        """How many times longer the latest files took to read than to decode."""
        return median_low(self._slowness.copy() or [0.0])

    def bytes_save_more(self, file_bytes: int, pixel_bytes: int) -> bool:
        """Whether keeping the file's bytes saves more time per byte than keeping its pixels."""
        read = self.slowness
        return read > 1 and read * pixel_bytes > (read + 1) * file_bytes

    def choose(self, sizes: Sequence[int]) -> int:
        """Returns the index of the form in which to keep a file.

        `sizes` runs from the form that saves most time to the one that saves most per byte. The
        choice is the first that leaves room for the last form of every file still to come.
        """
        self._choices += 1
        self._least_bytes += sizes[-1] + ENTRY_BYTES
        store = self._store
        room, held = (self.bound, 0) if store is None else (store.room, len(store))
        held = min(held, self._choices - 1)  # a file's bytes and its pixels may be two entries
        mean = self._least_bytes / max(self._choices, 1)
        spare = room - max(self._files - held - 1, 0) * mean * _MARGIN
        return next((at for at, size in enumerate(sizes) if size <= spare), len(sizes) - 1)
