"""Recognises the datasets whose samples can be had without calling their __getitem__.

Only an exact, unmodified type counts: a subclass might do anything.
"""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from ..cache.files import DISK, Files
from ..datasets.storage import Storage
from ..datasets.versions import RemoteFiles, download
from ..images import kernel
from ..images.batch import BatchWriter
from ..images.compose import run_exactly
from ..images.decoding import Options
from ..images.image import open_image
from ..images.pipeline import AsWritten, Stage, describe, to_pil_or_tensor
from ..images.replaced import is_replacement
from .records import name_sample

_FOLDERS = {
    "threadloader.datasets.folder.ImageFolder",
    "torchvision.datasets.folder.DatasetFolder",
    "torchvision.datasets.folder.ImageFolder",
}
_DIGITS = {
    "threadloader.datasets.mnist.MNIST",
    *(f"torchvision.datasets.mnist.{name}MNIST" for name in ("", "E", "Fashion", "K")),
}
_CIFARS = {"torchvision.datasets.cifar.CIFAR10", "torchvision.datasets.cifar.CIFAR100"}


class Kind(Enum):
    FILES = auto()  # image files
    PIXELS = auto()  # images in one uint8 array
    TENSORS = auto()  # a TensorDataset
    UNKNOWN = auto()  # only its own __getitem__ can load a sample


@dataclass(frozen=True, eq=False)
class InnerDataset:
    """A dataset that is neither a Subset nor a ConcatDataset, with what is known about it."""

    dataset: Any
    kind: Kind = Kind.UNKNOWN
    stages: Sequence[Stage] = ()  # of its transform
    pixels: np.ndarray | None = None  # (N, H, W) or (N, H, W, 3)
    options: Options = Options()
    obstacle: str = ""  # why its kind is UNKNOWN
    advice: str = ""

    @property
    def has_images(self) -> bool:
        return self.kind in (Kind.FILES, Kind.PIXELS)

    @property
    def target_transform(self) -> Any:
        return self.dataset.target_transform if self.has_images else None

    @property
    def storage(self) -> Storage | None:
        """Where its files are, if that is a URL."""
        storage = getattr(self.dataset, "_storage", None)
        return storage if isinstance(storage, Storage) else None

    @property
    def files(self) -> Files:
        """How a cache checks and reads its files."""
        return RemoteFiles(self.storage) if self.storage else DISK

    @cached_property
    def writer(self) -> BatchWriter:
        """Writes this dataset's images straight into a batch. Raises NotNative if nothing can."""
        size = None if self.pixels is None else (self.pixels.shape[2], self.pixels.shape[1])
        return BatchWriter(self.stages, self.options, size)

    def record(self, index: Any) -> tuple[Any, Any]:
        """Returns the path or the pixels, and the target before its transform."""
        if self.pixels is None:
            path, target = self.dataset.samples[index]
            return os.fsdecode(path), target
        target = self.dataset.targets[index]
        return self.pixels[index], int(target) if self.pixels.ndim == 3 else target

    def sample(self, index: Any, outer_index: Any) -> Any:
        """Returns what `dataset[index]` would. Errors name `outer_index`, which the user knows."""
        if not self.has_images:
            return self.dataset[index]
        source, target = self.record(index)
        name = name_sample(outer_index, source if self.pixels is None else None)
        source = download(self.storage, source) if self.storage else source
        image = open_image(source, self.options, name)
        image = to_pil_or_tensor(run_exactly([self.dataset.transform], image))
        return image, target if self.target_transform is None else self.target_transform(target)


def is_unmodified(dataset: Any, kind: type) -> bool:
    """Whether `dataset` is exactly a `kind`, and nobody has replaced how it reads a sample."""
    if type(dataset) is not kind or "__getitems__" in vars(dataset):
        return False
    modules = [each.__module__ for each in kind.__mro__]
    readers = (getattr(kind, name, None) for name in ("__getitem__", "__getitems__"))
    return all(_module_of(reader) in modules for reader in readers if reader is not None)


def _module_of(function: Any) -> str | None:
    return getattr(function, "__globals__", {}).get("__name__")


def recognise(dataset: Any, stages_for: Callable[[Any, str], list[Stage]]) -> InnerDataset:
    kind = type(dataset)
    name = f"{kind.__module__}.{kind.__qualname__}"

    def unknown(obstacle: str, advice: str = "") -> InnerDataset:
        return InnerDataset(dataset, obstacle=obstacle, advice=advice)

    if is_unmodified(dataset, TensorDataset):
        if all(map(is_plain_tensor, dataset.tensors)):
            return InnerDataset(dataset, Kind.TENSORS)
        obstacle = "the TensorDataset holds something other than plain CPU tensors"
        return unknown(obstacle, "use those")
    if name not in _FOLDERS | _DIGITS | _CIFARS or not is_unmodified(dataset, kind):
        return unknown(f"{kind.__qualname__} has its own way to load a sample")
    pixels, options = None, Options()
    if name in _FOLDERS:
        if not _loads_with_pillow(dataset):
            return unknown(f"the {kind.__name__} has a loader of its own", "leave out loader=")
        if name.startswith("threadloader."):
            options = Options(dataset.exif_orientation, dataset.reduced_decode)
    elif (pixels := _pixels_of(dataset.data, 3 if name in _DIGITS else 4)) is None:
        obstacle = f"the data of the {kind.__name__} is no longer uint8 images"
        return unknown(obstacle, "convert in its transform")
    if dataset.transform is None:
        return unknown(f"the {kind.__name__} has no transform")
    stages = stages_for(dataset.transform, "L" if name in _DIGITS else "RGB")
    if all(isinstance(stage, AsWritten) for stage in stages):
        return unknown(f"no step of the transform is known: {describe(stages)}")
    if kernel.MISSING:
        kernel.warn_if_missing()
        return unknown(kernel.MISSING, "build the kernel")
    found = Kind.FILES if pixels is None else Kind.PIXELS
    return InnerDataset(dataset, found, stages, pixels, options)


def path_in(dataset: Any, index: Any) -> str | None:
    """Returns the file behind a sample of any dataset that is laid out like an ImageFolder."""
    names = {f"{kind.__module__}.{kind.__qualname__}" for kind in type(dataset).__mro__}
    return os.fsdecode(dataset.samples[index][0]) if names & _FOLDERS else None


def is_plain_tensor(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return False
    return tensor.is_cpu and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)


def _loads_with_pillow(dataset: Any) -> bool:
    if type(dataset).__module__.startswith("threadloader."):
        return dataset.loader is None
    folder = sys.modules["torchvision.datasets.folder"]
    loaders = folder.default_loader, folder.pil_loader
    return (
        dataset.loader in loaders
        and all(_module_of(loader) == folder.__name__ for loader in loaders)
        and not is_replacement(Image.open)
        and sys.modules["torchvision"].get_image_backend() == "PIL"
    )


def _pixels_of(data: Any, dimensions: int) -> np.ndarray | None:
    pixels = data.numpy() if is_plain_tensor(data) and data.dtype == torch.uint8 else data
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8:
        return None
    return pixels if pixels.ndim == dimensions and pixels.shape[3:] in ((), (3,)) else None
