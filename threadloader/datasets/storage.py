"""Folders behind an fsspec URL. Retries and credentials are those of fsspec and its back ends."""

import os
import re
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.cached import CachingFileSystem, SimpleCacheFileSystem

from .archives import Archive, is_archive
from .walking import list_folder, quoted, unquoted, walk

T = TypeVar("T")

_PROCESS = os.getpid()  # obstore's threads do not outlive a fork
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_PASSWORD = re.compile(r"(://[^/@:]*):([^/]*)@")
_QUERY = re.compile(r"\?(.*?)(?=::|$)")
_SECRET_OPTION = re.compile("key|secret|token|pass|user|credential|auth|header|connection", re.I)
_MOST_CONNECTIONS = 256  # botocore's 10 would leave further workers waiting


class _Opened(threading.local):
    """Each thread's file systems. fsspec shares among threads those that are safe to share."""

    def __init__(self) -> None:
        self.by_storage: dict[tuple[int, str], tuple[Any, str]] = {}


@dataclass
class _Shared:
    """What the threads of one process have in common for one storage."""

    lock: Any = field(default_factory=threading.Lock)
    first: tuple[Any, str] | None = None  # the file system that was opened first, and its root


_opened = _Opened()
_shared: dict[tuple[int, str], _Shared] = {}


def is_url(root: object) -> bool:
    return isinstance(root, str) and bool(_URL.match(root)) and not root.startswith("file://")


class Storage:
    """A folder's URL with its options. It holds no connection, so it can be copied and pickled."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self._url, self._options, self._id = url, dict(options or {}), uuid.uuid4().hex
        self._protocols = [_protocol_of(each) for each in url.split("::")]
        uncached = (each for each in self._protocols if not each.endswith(("cache", "cached")))
        self._is_web = next(uncached, None) in ("http", "https")
        weakref.finalize(self, _forget, (os.getpid(), self._id))
        self.name = _QUERY.sub("", _PASSWORD.sub(r"\1@", url))  # the URL without its secrets
        self.prefix = self.name if self.name.endswith("/") else f"{self.name}/"

    def fetch(self, url: str) -> bytes:
        """Returns the bytes behind a sample's URL. Every download goes through here."""

        def read(files: Any, root: str) -> bytes:
            return _download(files, self._path_of(url, root))

        return self._call(read, f"cannot load {url}")

    def entries(self, folder: str) -> list[dict[str, Any]]:
        """fsspec's details, as they are now, of what lies directly in a folder below this one."""

        def list_afresh(files: Any, root: str) -> list[dict[str, Any]]:
            path = self._path_of(f"{folder}/", root)
            files.invalidate_cache()
            found = list_folder(_behind_caches(files), path)
            files.invalidate_cache()
            return found

        return self._call(list_afresh, f"cannot list {folder}")

    def details(self, url: str) -> dict[str, Any]:
        return self._call(lambda files, root: files.info(self._path_of(url, root)), url)

    def _path_of(self, url: str, root: str) -> str:
        return root + url[len(self.prefix) :] if url.startswith(self.prefix) else url

    def paths(self) -> list[str]:
        """Lists everything below the folder, relative to it. A folder's path ends in a slash."""

        def find(files: Any, root: str) -> list[str]:
            files = _behind_caches(files)
            method = getattr(files, "_find", getattr(files, "find", None))
            if method is None or method.__module__ in ("fsspec.spec", "fsspec.asyn"):
                found = dict(walk(files, root))
            else:  # a back end's own, which for an object store is one paged listing
                found = files.find(root, withdirs=True, detail=True)
            files.invalidate_cache()  # or it would keep a dict for each object
            if not found:
                raise FileNotFoundError
            return [
                path[len(root) :] + "/" * (info.get("type") == "directory")
                for path, info in found.items()
                if path.startswith(root) and path != root
            ]

        paths = self._call(find, f"cannot list {self.name}")
        return list(map(unquoted, paths)) if self._is_web else paths

    def in_url(self, path: str) -> str:
        """Returns a part of one of `paths()` as a URL has it."""
        return quoted(path) if self._is_web else path

    def _call(self, function: Callable[[Any, str], T], failure: str) -> T:
        try:
            return function(*self._open())
        except (ImportError, MemoryError):
            raise
        except FileNotFoundError:
            error: OSError = FileNotFoundError(f"{failure}: there is nothing at this URL")
        except Exception as cause:
            kind = PermissionError if isinstance(cause, PermissionError) else OSError
            error = kind(f"{failure}: {self._without_secrets(f'{type(cause).__name__}: {cause}')}")
        raise error  # out here it has no cause, whose text may hold a secret

    def _open(self) -> tuple[Any, str]:
        """Returns this thread's file system, and the folder's path in it with a final slash."""
        key = os.getpid(), self._id
        if key not in _opened.by_storage:
            shared = _shared.setdefault(key, _Shared())
            with shared.lock:  # one thread reads an archive's index, and the others wait for it
                if shared.first is None or _is_outdated(shared.first[0]):
                    shared.first = _opened.by_storage[key] = self._connect()
                    return shared.first
            first = shared.first[0]
            # A cache's temporary folder is that of the first, or each thread would start afresh.
            folders = first.storage if type(first) is SimpleCacheFileSystem else None
            is_shared = isinstance(first, Archive)
            _opened.by_storage[key] = shared.first if is_shared else self._connect(folders)
        return _opened.by_storage[key]

    def _connect(self, cache_folders: list[str] | None = None) -> tuple[Any, str]:
        options = self._options_by_protocol()
        if cache_folders:
            options[self._protocols[0]]["cache_storage"] = cache_folders
        files, root = fsspec.url_to_fs(self._url, **options)
        return Archive(files) if is_archive(files) else files, root and f"{root.rstrip('/')}/"

    def _options_by_protocol(self) -> dict[str, Any]:
        """Puts each option under its protocol's name. Loose ones are the first protocol's."""
        options = {name: dict(self._options.get(name, {})) for name in self._protocols}
        loose = {name: value for name, value in self._options.items() if name not in options}
        options[self._protocols[0]] |= loose
        for name in options.keys() & {"s3", "s3a"}:
            options[name] = _tuned_for_s3(options[name])
        return options

    def _without_secrets(self, text: str) -> str:
        in_url = [each[1] for each in _PASSWORD.findall(self._url)] + _QUERY.findall(self._url)
        secrets = {*in_url, *_secrets_in(self._options), *_secrets_in(fsspec.config.conf)} - {""}
        for secret in sorted(secrets, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return _PASSWORD.sub(r"\1@", re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text))

    def __repr__(self) -> str:
        return f"Storage({self.name!r})"


def _forget(key: tuple[int, str]) -> None:
    _shared.pop(key, None)
    _opened.by_storage.pop(key, None)


def _protocol_of(link: str) -> str:
    """Of one link in a chain such as `zip://train::simplecache::s3://bucket/all.zip`."""
    return link.partition("://")[0] if "://" in link or link.isalpha() else "file"


def _is_outdated(files: Any) -> bool:
    return isinstance(files, Archive) and files.has_changed()


def _behind_caches(files: Any) -> Any:
    while isinstance(files, CachingFileSystem):
        files = files.fs
    return files


def _download(files: Any, path: str) -> bytes:
    if type(files) is SimpleCacheFileSystem and not files.compression:
        return _through_simple_cache(files, path)
    if type(files).__name__ == "S3FileSystem" and os.getpid() == _PROCESS and _has_obstore():
        from .s3 import reader_for  # it needs the s3 extra

        files = reader_for(files)
    return files.cat_file(path)


@cache
def _has_obstore() -> bool:
    return find_spec("obstore") is not None


def _through_simple_cache(cache: Any, path: str) -> bytes:
    """fsspec would first ask whether the file exists, and let other threads read half of it."""
    path = cache._strip_protocol(path)
    if cached := cache._check_file(path):
        return Path(cached).read_bytes()
    data, target = _download(cache.fs, path), Path(cache.storage[-1], cache._mapper(path))
    partial = target.with_name(uuid.uuid4().hex)
    partial.write_bytes(data)
    partial.replace(target)
    return data


def _tuned_for_s3(options: dict[str, Any]) -> dict[str, Any]:
    # With more concurrency, s3fs first asks for each object's size, in a request of its own.
    options = {"max_concurrency": 1, **fsspec.config.conf.get("s3", {}), **options}
    pool = {"max_pool_connections": _MOST_CONNECTIONS}
    return options | {"config_kwargs": pool | (options.get("config_kwargs") or {})}


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _secrets_in(each, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif is_secret and isinstance(value, str):
        yield value
