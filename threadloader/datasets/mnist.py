"""The MNIST digits of LeCun, Cortes and Burges."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset

from .download import download as download_file
from .idx import read_idx

_MIRRORS = ("https://ossci-datasets.s3.amazonaws.com/mnist/",)
_CHECKSUMS = {  # of the gzipped files
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class MNIST(Dataset[tuple[Any, Any]]):
    """torchvision's MNIST: a sample is a grey PIL image and an int.

    The files lie in `root/MNIST/raw` or in `root` itself, gzipped or not. Nothing is written unless
    `download` is set and one of the four is missing. `data` is a uint8 tensor of shape (N, 28, 28)
    and `targets` an int64 tensor.
    """

    classes = [f"{digit} - {word}" for digit, word in enumerate(_DIGITS)]

    def __init__(
        self,
        root: str | os.PathLike[str],
        train: bool = True,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        download: bool = False,
    ) -> None:
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.train = train
        self.transform = transform
        self.target_transform = target_transform
        folder = Path(root).expanduser()
        if download:
            _download_missing(folder)
        split = "train" if train else "t10k"
        images = _require(folder, f"{split}-images-idx3-ubyte")
        labels = _require(folder, f"{split}-labels-idx1-ubyte")
        self.data = torch.from_numpy(read_idx(images, dimensions=3))
        self.targets = torch.from_numpy(read_idx(labels, dimensions=1)).long()
        if len(self.data) != len(self.targets):
            raise ValueError(
                f"{images} has {len(self.data)} images but {labels} has {len(self.targets)} labels"
            )

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, target = Image.fromarray(self.data[index].numpy()), int(self.targets[index])
        image = image if self.transform is None else self.transform(image)
        return image, target if self.target_transform is None else self.target_transform(target)

    def __repr__(self) -> str:
        counts = f"{len(self)} {'training' if self.train else 'test'} images"
        return f"{type(self).__name__}({os.fspath(self.root)!r}: {counts})"


def _raw_folder(root: Path) -> Path:
    return root / "MNIST" / "raw"


def _find(root: Path, name: str) -> Path | None:
    places = (folder / (name + end) for folder in (_raw_folder(root), root) for end in ("", ".gz"))
    return next(filter(Path.is_file, places), None)


def _require(root: Path, name: str) -> Path:
    if path := _find(root, name):
        return path
    raise RuntimeError(  # torchvision's type and first words
        f"Dataset not found: neither {_raw_folder(root)} nor {root} has {name} or {name}.gz. "
        "You can use download=True to download it."
    )


def _download_missing(root: Path) -> None:
    for name, md5 in _CHECKSUMS.items():
        if not _find(root, name):
            urls = [f"{mirror}{name}.gz" for mirror in _MIRRORS]
            download_file(urls, md5, _raw_folder(root) / f"{name}.gz")
