"""Folders behind an fsspec URL. Retries and credentials are those of fsspec and its back ends."""

import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import fsspec

T = TypeVar("T")

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_PASSWORD = re.compile(r"(://[^/@:]*):([^/]*)@")
_QUERY = re.compile(r"\?(.*?)(?=::|$)")
_SECRET_OPTION = re.compile("key|secret|token|pass|user|credential|auth|header|connection", re.I)
_MOST_CONNECTIONS = 256  # botocore's 10 would leave further workers waiting


class _Opened(threading.local):
    """Each thread's file systems. fsspec shares among threads those that are safe to share."""

    def __init__(self) -> None:
        self.by_storage: dict[tuple[int, str], tuple[Any, str]] = {}


_opened = _Opened()


def is_url(root: object) -> bool:
    return isinstance(root, str) and bool(_URL.match(root)) and not root.startswith("file://")


class Storage:
    """A folder's URL with its options. It holds no connection, so it can be copied and pickled."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self._url, self._options, self._id = url, dict(options or {}), uuid.uuid4().hex
        self._is_s3 = url.startswith(("s3://", "s3a://"))
        self.name = _QUERY.sub("", _PASSWORD.sub(r"\1@", url))  # the URL without its secrets
        self.prefix = self.name if self.name.endswith("/") else f"{self.name}/"

    def fetch(self, url: str) -> bytes:
        """Returns the bytes behind a sample's URL. Every download goes through here."""

        def read(files: Any, root: str) -> bytes:
            if self._is_s3:
                from .s3 import reader_for  # it needs s3fs, which is optional

                files = reader_for(files)
            return files.cat_file(self._path_of(url, root))

        return self._call(read, f"cannot load {url}")

    def entries(self, folder: str) -> list[dict[str, Any]]:
        """fsspec's details, as they are now, of what lies directly in a folder below this one."""

        def list_afresh(files: Any, root: str) -> list[dict[str, Any]]:
            path = self._path_of(f"{folder}/", root)
            files.invalidate_cache()
            found = files.ls(path, detail=True)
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
            if getattr(files, "_find", files.find).__module__ in ("fsspec.spec", "fsspec.asyn"):
                found = dict(_walk(files, root))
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

        return self._call(find, f"cannot list {self.name}")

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
        """Returns the file system, and the folder's path in it with a final slash."""
        key = os.getpid(), self._id
        if key not in _opened.by_storage:
            files, root = fsspec.url_to_fs(self._url, **self._tuned_options())
            _opened.by_storage[key] = files, root and f"{root.rstrip('/')}/"
        return _opened.by_storage[key]

    def _tuned_options(self) -> dict[str, Any]:
        if not self._is_s3:
            return self._options
        # With more concurrency, s3fs first asks for each object's size, in a request of its own.
        options = {"max_concurrency": 1, **fsspec.config.conf.get("s3", {}), **self._options}
        pool = {"max_pool_connections": _MOST_CONNECTIONS}
        return options | {"config_kwargs": pool | (options.get("config_kwargs") or {})}

    def _without_secrets(self, text: str) -> str:
        in_url = [each[1] for each in _PASSWORD.findall(self._url)] + _QUERY.findall(self._url)
        secrets = {*in_url, *_secrets_in(self._options), *_secrets_in(fsspec.config.conf)} - {""}
        for secret in sorted(secrets, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return _PASSWORD.sub(r"\1@", re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text))

    def __repr__(self) -> str:
        return f"Storage({self.name!r})"


def _walk(files: Any, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Lists folder by folder. fsspec's own walk silently omits a subfolder that fails."""
    for info in files.ls(folder, detail=True):
        if (path := info["name"].rstrip("/")) != folder.rstrip("/"):
            yield path, info
            if info["type"] == "directory":
                yield from _walk(files, info["name"])


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _secrets_in(each, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif is_secret and isinstance(value, str):
        yield value
