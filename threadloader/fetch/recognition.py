"""Recognises the datasets whose samples can be had without calling their __getitem__.

Only an exact, unmodified type counts: a subclass might do anything.
"""

import os
import sys
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from ..datasets.storage import Storage
from ..images import decoding, kernel
from ..images.compose import plan_for
from ..images.fused import Fused
from ..images.plan import Plan
from ..images.planning import Fidelity, Run, split
from ..images.recognise import flatten
from ..images.replaced import is_replacement, replaced_function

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
class Known:
    """What is known about a dataset that is neither a Subset nor a ConcatDataset."""

    dataset: Any
    kind: Kind = Kind.UNKNOWN
    runs: tuple[Run, ...] = ()  # of its transform
    pixels: Any = None  # an array of shape (N, H, W) or (N, H, W, 3)
    obstacle: str = ""  # why it cannot be loaded a batch at a time
    advice: str = ""

    @property
    def plan(self) -> Plan:
        return self.runs[0].plan

    @property
    def format(self) -> tuple[tuple[int, int, int], torch.dtype]:
        """The shape and dtype of its images, if there is no obstacle."""
        plan: Any = self.plan
        return (len(plan.mode), plan.size[1], plan.size[0]), plan.table.values.dtype

    @property
    def target_transform(self) -> Any:
        return self.dataset.target_transform if self.runs else None

    @property
    def storage(self) -> Storage | None:
        """Where its files are, if that is a URL."""
        storage = getattr(self.dataset, "_storage", None)
        return storage if isinstance(storage, Storage) else None

    @property
    def decode(self) -> Any:
        """What its loader does with a file's bytes."""
        is_ours = type(self.dataset).__module__.startswith("threadloader.")
        return decoding.decode if is_ours else decoding.decode_as_torchvision

    def record(self, index: Any) -> tuple[Any, Any]:
        """Returns the path or the pixels, and the target before its transform."""
        if self.pixels is None:
            path, target = self.dataset.samples[index]
            return os.fsdecode(path), target
        target = self.dataset.targets[index]
        return self.pixels[index], int(target) if self.pixels.ndim == 3 else target


def is_unmodified(dataset: Any, kind: type) -> bool:
    """Whether `dataset` is exactly a `kind`, and nobody has replaced how it reads a sample."""
    if type(dataset) is not kind or "__getitems__" in vars(dataset):
        return False
    modules = [each.__module__ for each in kind.__mro__]
    readers = (getattr(kind, name, None) for name in ("__getitem__", "__getitems__"))
    return all(_module_of(reader) in modules for reader in readers if reader is not None)


def _module_of(function: Any) -> str | None:
    return getattr(function, "__globals__", {}).get("__name__")


def recognise(dataset: Any, fidelity: Fidelity) -> Known:
    kind = type(dataset)
    name = f"{kind.__module__}.{kind.__qualname__}"

    def unknown(obstacle: str, advice: str = "") -> Known:
        return Known(dataset, obstacle=obstacle, advice=advice)

    if is_unmodified(dataset, TensorDataset):
        if all(map(is_plain_tensor, dataset.tensors)):
            return Known(dataset, Kind.TENSORS)
        obstacle = "the TensorDataset holds something other than plain CPU tensors"
        return unknown(obstacle, "use those")
    if name not in _FOLDERS | _DIGITS | _CIFARS or not is_unmodified(dataset, kind):
        return unknown(f"{kind.__qualname__} has its own way to load a sample")
    pixels = None
    if name in _FOLDERS:
        if not _loads_with_pillow(dataset):
            return unknown(f"the {kind.__name__} has a loader of its own", "leave out loader=")
    elif (pixels := _pixels_of(dataset.data, 3 if name in _DIGITS else 4)) is None:
        obstacle = f"the data of the {kind.__name__} is no longer uint8 images"
        return unknown(obstacle, "convert in its transform")
    if dataset.transform is None:
        return unknown(f"the {kind.__name__} has no transform")
    if kernel.MISSING:
        kernel.warn_if_missing()
        return unknown(kernel.MISSING, "build the kernel")
    if replaced := replaced_function():
        return unknown(f"the program has replaced {replaced}")
    runs = _runs_of(dataset.transform, pixels, fidelity)
    if not any(run.plan.count for run in runs):
        return unknown(f"no step of the transform is known: {'; '.join(x.plan.text for x in runs)}")
    found = Kind.FILES if pixels is None else Kind.PIXELS
    return Known(dataset, found, runs, pixels, *_obstacle_to_batches(dataset, runs[0].plan))


def _runs_of(transform: Any, pixels: np.ndarray | None, fidelity: Fidelity) -> tuple[Run, ...]:
    mode = "L" if pixels is not None and pixels.ndim == 3 else "RGB"
    if type(transform) is Fused and mode == "RGB" and not transform._options.exif_orientation:
        return (*transform._runs,)
    steps, size = [*flatten(transform)], None if pixels is None else pixels.shape[2:0:-1]
    if steps and not (plan := plan_for(steps, mode, size, fidelity)).obstacle:
        return (Run(plan, mode, steps),)
    return (*split(steps, mode, partial(plan_for, size=None)),)


def _obstacle_to_batches(dataset: Any, plan: Plan) -> tuple[str, str]:
    advice = "known steps that end in tensors of one size make whole batches"
    if plan.obstacle:
        return f"a step runs as written: {plan.obstacle}", advice
    if not (plan.table and plan.size):
        return "the samples need not be tensors of one size", advice
    for switch in ("exif_orientation", "reduced_decode"):
        if vars(dataset).get(switch) and type(dataset).__module__.startswith("threadloader."):
            return f"{switch} is on", ""
    return "", ""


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
