"""Tells a cache whether an object behind a URL has changed, without downloading it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter, time_ns
from typing import Any, Protocol

import numpy as np

from .cache import Cache
from .files import Version, read_through_cache
from .marks import UNMARKED, mark_of


class Storage(Protocol):
    """A folder behind a URL."""

    def fetch(self, url: str) -> bytes: ...

    def entries(self, folder: str) -> list[dict[str, Any]]: ...

    def details(self, url: str) -> dict[str, Any]: ...


class RemoteFiles:
    """The cache's source of remote files. Their versions come from one listing an epoch."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def versions(self, cache: Cache, paths: Sequence[str]) -> list[Version | None]:
        return [self._version(cache, url) for url in paths]

    def read_timed(self, path: str, size: int) -> tuple[bytes, float]:
        start = perf_counter()
        return self._storage.fetch(path), perf_counter() - start

    def _version(self, cache: Cache, url: str) -> Version | None:
        folder, _, name = url.rpartition("/")
        names, marks = cache.listing(folder, partial(self._list, folder))
        at = names.searchsorted(hash(name))
        if at == len(names) or names[at] != hash(name):
            return None
        if marks[at] != UNMARKED:
            return 0, 0, 0, int(marks[at])
        try:  # a web server's listing has only names
            details = self._storage.details(url)
        except OSError:
            return None
        if mark := mark_of(details):
            return 0, 0, 0, mark
        return 0, time_ns(), 0, 0  # as if it had just changed, so its contents decide

    def _list(self, folder: str) -> np.ndarray:
        """Lists a folder as two rows: the names' hashes, sorted, and their versions' hashes."""
        found = []
        with suppress(OSError):  # then each download says what is wrong
            found = self._storage.entries(folder)
        pairs = sorted((hash(each["name"].rpartition("/")[2]), mark_of(each)) for each in found)
        return np.array(pairs, np.int64).reshape(-1, 2).T.copy()


def download(storage: Storage, url: str) -> bytes:
    """The object's bytes, by way of this thread's cache if it has one."""
    data = read_through_cache(url, RemoteFiles(storage))
    return storage.fetch(url) if data is None else data
