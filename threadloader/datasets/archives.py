"""A zip or tar file, whose index is read once and serves all threads."""

import copy
import posixpath
import stat
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any

from fsspec.core import OpenFile

from ..cache.marks import mark_of

_MOST_LINKS = 40  # in one path
_BLOCK_BYTES = 256 << 10  # a remote file's read-ahead, which is wasted on samples in random order


def is_archive(files: Any) -> bool:
    return type(files).protocol in ("zip", "tar")


class Archive:
    """Stands in for fsspec's file system, which serves one thread and knows no links."""

    def __init__(self, files: Any) -> None:
        self._files, self._is_zip = files, type(files).protocol == "zip"
        self._archive = files.zip if self._is_zip else files.tar
        self._lock, self._own = threading.Lock(), threading.local()
        self._members: dict[str, Any] = {}
        self._links: dict[str, str] = {}
        self._folders = defaultdict[str, set[str]](set, {"": set()})
        for member in self._archive.infolist() if self._is_zip else self._archive.getmembers():
            self._add(member)
        self._mark = self._mark_now()

    def _add(self, member: Any) -> None:
        path = _normal(member.filename if self._is_zip else member.name)
        if member.is_dir() if self._is_zip else member.isdir():
            self._folders.setdefault(path, set())
        elif self._is_zip and stat.S_ISLNK(member.external_attr >> 16):
            self._links[path] = self._archive.read(member).decode()
        elif not self._is_zip and member.issym():
            self._links[path] = member.linkname
        else:
            self._members[path] = member
        while path:
            path, name = posixpath.split(path)
            self._folders[path].add(name)

    def has_changed(self) -> bool:
        return self._mark_now() != self._mark

    def _mark_now(self) -> int | None:
        with suppress(OSError):
            if (source := self._source()) is not None:
                source.invalidate_cache()
                return mark_of(source.info(self._files.of.path))
        return None

    def real_path(self, path: str) -> str:
        """Follows the links. A path that leaves the archive then begins with `..`."""
        real, pending, followed = "", _normal(path).split("/"), 0
        while pending:
            real = _normal(posixpath.join(real, pending.pop(0)))
            if (target := self._links.get(real)) and (followed := followed + 1) <= _MOST_LINKS:
                pending[:0] = target.split("/")
                real = ".." if target.startswith("/") else posixpath.dirname(real)
        return real

    def info(self, path: str) -> dict[str, Any]:
        real = self.real_path(path)
        if real.partition("/")[0] == "..":
            kind = "link"
        elif real in self._folders or real in self._members:
            kind = "directory" if real in self._folders else "file"
        else:
            raise FileNotFoundError(path)
        return {"name": path, "type": kind}

    def ls(self, path: str, detail: bool = True) -> list[dict[str, Any]]:
        if (real := self.real_path(path)) not in self._folders:
            raise FileNotFoundError(path)
        found = []
        for name in self._folders[real]:
            inner = posixpath.join(real, name)
            kind = "link" if inner in self._links else "file"
            kind = "directory" if inner in self._folders else kind
            found.append({"name": posixpath.join(path, name), "type": kind, "version": self._mark})
        return found

    def invalidate_cache(self) -> None:
        """The index stays. An archive that has changed gets a new one."""

    def cat_file(self, path: str) -> bytes:
        if (member := self._members.get(path) or self._members.get(self.real_path(path))) is None:
            raise FileNotFoundError(path)
        if not hasattr(self._own, "archive"):
            self._own.archive = self._on_own_handle()
        if self._own.archive is not None:
            return self._read(self._own.archive, member)
        with self._lock:
            return self._read(self._archive, member)

    def _read(self, archive: Any, member: Any) -> bytes:
        return archive.read(member) if self._is_zip else archive.extractfile(member).read()

    def _source(self) -> Any:
        """The file system that holds the archive, as this thread may use it. None if unknown."""
        opened = getattr(self._files, "of", None)
        if not isinstance(opened, OpenFile) or is_archive(source := opened.fs):
            return None
        if getattr(source, "local_file", False):  # a cache would download it again
            return source
        return type(source)(*source.storage_args, **source.storage_options)

    def _on_own_handle(self) -> Any:
        """The same index on another open file. None if all have to share one, as under gzip."""
        source = self._source()
        if source is None or self._files.fo is not self._files.of.fobjects[0] or self.has_changed():
            return None
        handle = source.open(self._files.of.path, "rb", block_size=_BLOCK_BYTES)
        if handle is self._files.fo:  # as in fsspec's memory
            return None
        twin = copy.copy(self._archive)
        if self._is_zip:
            twin.fp, twin._lock = handle, threading.RLock()
        else:
            twin.fileobj = handle
        return twin


def _normal(path: str) -> str:
    path = posixpath.normpath(path.lstrip("/"))
    return "" if path == "." else path
