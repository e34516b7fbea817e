"""Images in one folder per class."""

import os
from collections.abc import Callable, Iterator, Mapping, MutableSequence
from typing import Any

from torch.utils.data import Dataset

from ..cache.files import read_through_cache
from ..cache.remote import download
from ..images import decoding, pending
from ..images.local import local
from ..images.opening import open_image
from .listing import EXTENSIONS, LocalTree, RemoteTree, images_under
from .samples import Sample, Samples
from .storage import Storage, is_url

_MOST_CLASSES_NAMED = 10


class ImageFolder(Dataset[tuple[Any, Any]]):
    """torchvision's ImageFolder: `root/dog/1.jpg` is an RGB image of the class `dog`.

    `loader` takes a path and returns an image; None is the built-in decoder, to which the two
    switches belong. `exif_orientation` turns each picture upright as its metadata says.
    `reduced_decode` lets a threadloader DataLoader decode a large JPEG at 1/2, 1/4 or 1/8 of its
    size where the transform shrinks it anyway, which is faster and changes pixels slightly.

    `root` may be any fsspec URL, such as "s3://bucket/train". `storage_options` go to fsspec.
    """

    _storage: Storage | None = None  # of a URL

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        loader: Callable[[str], Any] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        exif_orientation: bool = False,
        reduced_decode: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if loader is not None and (exif_orientation or reduced_decode):
            raise ValueError(
                "exif_orientation and reduced_decode are settings of the built-in decoder, "
                "so they cannot be combined with loader"
            )
        if is_url(root):
            self._storage = Storage(str(root), storage_options)
            root = self._storage.name
        elif storage_options and not str(root).startswith("file://"):
            raise ValueError(f"storage_options need a URL as a str, and root is {root!r}")
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.transform = transform
        self.target_transform = target_transform
        self.loader = loader
        self.exif_orientation = exif_orientation
        self.reduced_decode = reduced_decode
        self.classes: list[str] = []
        self.targets: list[int] = []
        self.samples: MutableSequence[Sample] = Samples(self._list(is_valid_file, allow_empty))
        self.imgs = self.samples
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}

    def _list(
        self, is_valid_file: Callable[[str], bool] | None, allow_empty: bool
    ) -> Iterator[tuple[str, int, list[str]]]:
        """Yields folder by folder, to hold few names at once. Fills `classes` and `targets`."""
        storage, empty = self._storage, []
        tree = RemoteTree(storage) if storage else LocalTree(os.path.expanduser(self.root))
        root = tree.root
        for name in tree.subfolders():
            label, count_before = len(self.classes), len(self.targets)
            for prefix, files in images_under(tree, name, is_valid_file):
                self.targets += [label] * len(files)
                yield prefix, label, files
            if len(self.targets) == count_before:
                if name.startswith("."):  # some tool's own, such as .cache
                    continue
                empty.append(name)
            self.classes.append(name)
        if not self.classes:
            raise FileNotFoundError(
                f"Couldn't find any class folder in {root}. Put the images in one folder per "
                f"class, such as {os.path.join(root, 'dog', '1.jpg')}, or if this folder is itself "
                "a class, pass its parent as root."
            )
        if empty and not allow_empty:
            raise FileNotFoundError(_empty_classes_message(root, empty, is_valid_file is None))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        if self.loader is None:
            name = f"{path} (index {index})"
            if self._storage:
                data = download(self._storage, path)
            else:
                data = read_through_cache(os.fsdecode(path)) or decoding.read(path, name)
            if self.reduced_decode and local.defers:
                options = decoding.Options(self.exif_orientation, reduced_decode=True)
                image = pending.as_pil(open_image(data, options, name))
            else:
                image = decoding.decode(data, name, self.exif_orientation)
        else:
            image = self.loader(path)
        if self.transform is not None:
            image = self.transform(image)
        return image, target if self.target_transform is None else self.target_transform(target)

    def __repr__(self) -> str:
        counts = f"{len(self)} images in {len(self.classes)} classes"
        return f"{type(self).__name__}({os.fspath(self.root)!r}: {counts})"


def _empty_classes_message(root: str, empty: list[str], by_extension: bool) -> str:
    unnamed = len(empty) - _MOST_CLASSES_NAMED
    names = ", ".join(empty[:_MOST_CLASSES_NAMED]) + (f" and {unnamed} more" * (unnamed > 0))
    rule = f"its name ends in {', '.join(EXTENSIONS)}" if by_extension else "is_valid_file says so"
    return (
        f"Found no valid file for the classes {names} in {root}. Add images, remove those folders, "
        f"or pass allow_empty=True to keep them as classes. A file is valid if {rule}."
    )
