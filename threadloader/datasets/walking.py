"""Lists a tree folder by folder, with the same result as on a local disk.

fsspec's own walk silently omits a subfolder that fails, and follows no link.
"""

import os
import posixpath
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

_MOST_LEVELS = 32  # Linux follows 40 links in one path, and then shows the folder as a file

Details = dict[str, Any]  # fsspec's, of a file or folder


def quoted(path: str) -> str:
    return quote(path, errors="surrogateescape")


def unquoted(path: str) -> str:
    return unquote(path, errors="surrogateescape")


def list_folder(files: Any, folder: str) -> list[Details]:
    if folder.startswith(("http://", "https://")):
        return _linked_from(files, folder.rstrip("/") + "/")
    found = files.ls(folder, detail=True)
    return [each for each in found if each["name"].rstrip("/") != folder.rstrip("/")]


def walk(files: Any, folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[tuple[str, Details]]:
    """Yields the path and type of all that is below a folder. `ancestors` are real paths."""
    ancestors = ancestors or (_real(files, folder),)
    if len(ancestors) > _MOST_LEVELS:
        raise OSError(f"{folder} lies too deep, as it would behind links that loop")
    for details in list_folder(files, folder):
        path, kind = details["name"].rstrip("/"), details["type"]
        real = ancestors[-1] + posixpath.basename(path) + "/"
        if kind not in ("file", "directory") or details.get("islink"):
            kind = _type_behind(files, path)
            real = _real(files, path) if kind == "directory" else real
        if kind != "directory":
            yield path, {"type": kind}
        elif not any(each.startswith(real) for each in ancestors):  # which would make a loop
            yield path, {"type": kind}
            yield from walk(files, details["name"], (*ancestors, real))


def _type_behind(files: Any, link: str) -> str:
    try:
        kind = files.info(link)["type"]
    except FileNotFoundError:  # a link that leads nowhere fails when it is loaded, by name
        return "file"
    if kind == "link" and not posixpath.splitext(link)[1]:
        raise OSError(f"the link {link} cannot be followed, and may stand for a folder of images")
    return kind


def _real(files: Any, folder: str) -> str:
    """The folder's path without links, where the back end can tell, and with a final slash."""
    if hasattr(files, "real_path"):
        folder = files.real_path(folder)
    elif hasattr(getattr(files, "ftp", None), "normalize"):  # SFTP
        folder = files.ftp.normalize(folder)
    elif getattr(files, "local_file", False):
        folder = os.path.realpath(folder).replace(os.sep, "/")
    return f"/{folder.strip('/')}/".replace("//", "/")


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def _linked_from(files: Any, page: str) -> list[Details]:
    """Reads a web server's index. fsspec would take `./` for a folder, and `http1/` for a URL."""
    links, here = _Links(), urlsplit(page)
    links.feed(files.cat_file(page).decode(errors="surrogateescape"))
    targets, folder = (urlsplit(urljoin(page, each)) for each in links.targets), unquoted(here.path)
    paths = {unquoted(each.path) for each in targets if each.hostname == here.hostname}
    return [
        {
            "name": page + quoted(path[len(folder) :]),
            "type": "directory" if path[-1] == "/" else "file",
        }
        for path in sorted(paths - {folder})
        if path.startswith(folder)
    ]
