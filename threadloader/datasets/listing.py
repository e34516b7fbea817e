"""Finds the image files under a folder, in torchvision's order."""

import os
from collections.abc import Callable, Iterable, Iterator

from .storage import Storage

TORCHVISION_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
EXTENSIONS = (*TORCHVISION_EXTENSIONS, ".avif", ".gif", ".jfif", ".jpe", ".mpo")

# Folders in which tools leave copies, thumbnails or metadata under the names of images.
_IGNORED_FOLDERS = frozenset({".ipynb_checkpoints", "__MACOSX", ".AppleDouble", "@eaDir", ".git"})

# The real paths of the folders that a walk came through, each with its final separator.
Ancestors = tuple[str, ...]
Folders = Iterable[tuple[str, list[str]]]  # each one's path with the final separator, and files


class LocalTree:
    """A local folder tree, scanned folder by folder on demand."""

    def __init__(self, root: str) -> None:
        self.root = root.removeprefix("file://")

    def subfolders(self) -> list[str]:
        return sorted(name for name, _ in _scan(self.root, (_real(self.root),))[1])

    def folders_under(self, subfolder: str) -> Folders:
        top = os.path.join(self.root, subfolder)
        found = []
        pending: list[tuple[str, Ancestors]] = [(top, (_real(self.root), _real(top)))]
        while pending:
            folder, ancestors = pending.pop()
            files, children = _scan(folder, ancestors)
            pending += [(os.path.join(folder, name), (*ancestors, real)) for name, real in children]
            found.append((folder, files))
        return [(os.path.join(folder, ""), sorted(files)) for folder, files in sorted(found)]


class RemoteTree:
    """A remote folder tree, from one listing of everything, since each request is slow."""

    def __init__(self, storage: Storage) -> None:
        self.root, self._storage = storage.name, storage
        self._files: dict[str, dict[str, list[str]]] = {}  # by subfolder of the root, and folder
        for path in storage.paths():
            *folders, name = path.split("/")
            if not any(each in _IGNORED_FOLDERS or each.startswith("._") for each in folders):
                subfolder = self._files.setdefault(folders[0] if folders else "", {})
                if name and not name.startswith("._"):
                    subfolder.setdefault("/".join(folders), []).append(name)

    def subfolders(self) -> list[str]:
        return sorted(self._files.keys() - {""})

    def folders_under(self, subfolder: str) -> Folders:
        groups = [self._files[subfolder]] if subfolder else self._files.values()
        in_url = self._storage.in_url  # after sorting, as an escaped name sorts differently
        for folder, files in sorted(each for group in groups for each in group.items()):
            prefix = self._storage.prefix + in_url(folder) + "/" * bool(folder)
            yield prefix, list(map(in_url, sorted(files)))


def images_under(
    tree: LocalTree | RemoteTree,
    subfolder: str = "",
    is_valid_file: Callable[[str], bool] | None = None,
) -> Iterator[tuple[str, list[str]]]:
    """Yields each folder that has images: its path with the final separator, and their names."""
    for prefix, files in tree.folders_under(subfolder):
        if is_valid_file is None:
            names = [name for name in files if name.lower().endswith(EXTENSIONS)]
        else:
            names = [name for name in files if is_valid_file(prefix + name)]
        if names:
            yield prefix, names


def _scan(folder: str, ancestors: Ancestors) -> tuple[list[str], list[tuple[str, str]]]:
    """Returns the files' names, and the name and real path of each folder to enter."""
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.startswith("._"):  # the resource fork of a file that came from macOS
                continue
            try:
                is_folder = entry.is_dir()
            except OSError:  # a link that leads nowhere fails when it is loaded, by name
                is_folder = False
            if not is_folder:
                files.append(name)
            elif name not in _IGNORED_FOLDERS:
                may_be_link = entry.is_symlink() or os.name == "nt"  # a junction is no symlink
                real = _real(entry.path) if may_be_link else ancestors[-1] + name + os.sep
                # A link to an ancestor, or anything above one, would make a loop.
                if not any(visited.startswith(real) for visited in ancestors):
                    folders.append((name, real))
    return files, folders


def _real(folder: str) -> str:
    return os.path.join(os.path.realpath(folder), "")
