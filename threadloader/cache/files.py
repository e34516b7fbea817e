"""Finds a file in the cache, and makes sure that it has not changed."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_128_digest as digest_of

from ..images import kernel
from ..images.local import HITS, local
from .cache import Cache
from .store import Entry, Label

Version = tuple[int, int, int, int]  # a file's size, its ctime and mtime in ns, and its inode

# A file that changes twice within a tick of its file system's clock keeps its times.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_100_000_000
_MOST_FILE_BYTES = 1 << 28


class Files(Protocol):
    """A source of files, such as the disk or a bucket, as the cache sees it."""

    def versions(self, cache: Cache, paths: Sequence[str]) -> Sequence[Version | None]:
        """Returns each file's version, or None for one that must not be cached."""

    def read_timed(self, path: str, size: int) -> tuple[bytes | None, float]:
        """Returns a file's bytes and the seconds spent. None has the caller read it."""


class _Disk:
    def versions(self, cache: Cache, paths: Sequence[str]) -> Sequence[Version | None]:
        return kernel.stat_files(tuple(paths))

    def read_timed(self, path: str, size: int) -> tuple[bytes | None, float]:
        return kernel.read_whole_file(path, size) if size <= _MOST_FILE_BYTES else (None, 0.0)


DISK = _Disk()


class Miss(NamedTuple):
    """A file that was not in the cache, and has been read."""

    data: bytes
    label: Label
    seconds: float


def find_or_read(
    cache: Cache, key: int, files: Files, path: str, version: Version
) -> Entry | Miss | None:
    """Returns the file's entry if that is still valid, or else reads the file.

    An entry is valid if the file's version is unchanged, or failing that its contents.
    """
    entry, stamp = cache.find(key), hash(version)
    if entry is not None and entry.stamp == stamp:
        return entry
    size, changed = version[:2]
    if time.time_ns() - changed < (_FINE_TICK_NS if changed % 10**7 else _COARSE_TICK_NS):
        stamp = 0
    data, seconds = files.read_timed(path, size)
    if data is None:
        return None
    cache.note_read(len(data), seconds)
    digest = digest_of(data)
    if entry is not None and entry.digest == digest:
        cache.restamp(key, digest, stamp)
        return entry
    if entry is not None:
        cache.discard(key)
    return Miss(data, Label(stamp, digest), seconds)


def keep_bytes(cache: Cache, key: int, miss: Miss) -> None:
    contents = np.frombuffer(miss.data, np.uint8)
    cache.add(key, miss.label, contents.shape, partial(np.copyto, src=contents))


def read_through_cache(path: str, files: Files = DISK) -> bytes | None:
    """A file's bytes, which this thread's cache keeps if the storage is slow.

    None if there is no cache, or the caller has to read the file itself.
    """
    cache: Any
    cache, key = local.cache, hash((path, "bytes"))
    if cache is None or cache.is_full and not cache.has(key):
        return None
    (version,) = files.versions(cache, [path])
    found = version and find_or_read(cache, key, files, path, version)
    if found is None:
        return None
    if isinstance(found, Miss):
        data = found.data
        if cache.slowness > 1 or files is not DISK:
            keep_bytes(cache, key, found)
    else:
        data = found.data.tobytes()
        local.report[HITS] += 1
    local.latest_read = data, path, isinstance(found, Entry)
    return data
