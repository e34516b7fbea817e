"""`fuse`: a transform as one native callable, for use in a Dataset of one's own."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..isolation.current import current
from ..transforms.base import Step, Transform
from . import compose, hooks, kernel, pending
from .decoding import Options
from .draws import KernelDraws
from .image import DeferredImage
from .local import local
from .opening import open_image
from .planning import Fidelity, describe, make_plan, split
from .recognise import flatten

_FILES = (str, os.PathLike, bytes, bytearray, memoryview)


class Fused(Transform):
    def __init__(self, transform: Step, options: Options) -> None:
        self.transforms = (transform,)
        self._options = options
        plan = partial(make_plan, size=None, fidelity=Fidelity.TOLERANT)
        self._runs = split([*flatten(transform)], "RGB", plan)

    def __call__(self, image: Any, *others: Any) -> Any:
        if not others and not isinstance(image, tuple | list | Mapping):
            return self._on_image(open_image(image, self._options))
        if local.defers:
            return self._on_sample(image, others)
        with hooks.deferred_images():
            result = self._on_sample(image, others)
            hooks.finish(result)
            return result

    def _on_image(self, value: Any) -> Any:
        for plan, mode, steps in self._runs:
            done = plan.count
            if done and type(value) is DeferredImage:
                draws = KernelDraws(current.streams)
                try:
                    value = plan.make(plan.draw(value, draws), draws)
                finally:
                    draws.finish()
            elif done and (pixels := _loaded(value)) and pixels.mode == mode:
                value = plan.apply(value, pixels)
            else:
                value, done = pending.as_pil(value), 0
            value = compose.as_written(steps[done:], value)
        return pending.as_pil(value)

    def _on_sample(self, first: Any, others: tuple[Any, ...]) -> Any:
        """Opens the image in a v2 sample, and gives the sample to the transform itself.

        Only the transform knows what to do with masks and boxes.
        """
        sample = (first, *others) if others else first
        leaves, layout = tree_flatten(sample)
        image = _image_in(sample, leaves)
        if place := [at for at, leaf in enumerate(leaves) if leaf is image][:1]:
            leaves[place[0]] = pending.as_pil(open_image(image, self._options))
            sample = tree_unflatten(leaves, layout)
        return self.transforms[0](*sample) if others else self.transforms[0](sample)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.transforms[0], self._options)

    def __repr__(self) -> str:
        return f"fuse({describe(self._runs)})"


def _loaded(value: Any) -> DeferredImage | None:
    if pending.is_pillows(value):
        value.load()
    return pending.at_hand(value)


def _image_in(sample: Any, leaves: list[Any]) -> Any:
    """Finds the image among a sample's leaves. Others may be strings too, such as a caption."""
    opened = [leaf for leaf in leaves if _is_opened_image(leaf)]
    if isinstance(sample, Mapping):
        named = [sample[key] for key in ("image", "img") if key in sample]
    else:
        named = [first for first in sample[:1] if _is_file(first) or _is_picture_array(first)]
        if opened and named and type(named[0]) is str and "." not in named[0]:
            named = [path for path in named if os.path.isfile(path)]  # or else it is a label
    found = named[:1] or opened[:1] or [*filter(_is_file, leaves)]
    if len(found) > 1:
        raise TypeError(
            f"fuse cannot tell which of {len(found)} paths or bytes in the sample is the image. "
            'Put it first in a tuple, or under "image" in a dict.'
        )
    return found[0] if found else None


def _is_file(value: Any) -> bool:
    return isinstance(value, _FILES)


def _is_picture_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)


def _is_opened_image(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim >= 3 and type(value).__name__ in ("Tensor", "Image", "Video")
    return isinstance(value, Image.Image)


def fuse(transform: Step, *, exif_orientation: bool = False, reduced_decode: bool = False) -> Step:
    """`transform` as one native callable that takes a path, bytes, a PIL image or a uint8 array.

    A file is decoded as RGB, and an array counts as the PIL image that it would make. Random
    parameters come from torch's generator exactly as `transform` would draw them. Steps that the
    kernel lacks run as written; printing the result shows which. The settings are read now, so
    fuse again after changing them.

    It also takes the samples of torchvision's v2: several arguments, a tuple or a dict, with masks
    and boxes. The image is the first item, or a dict's "image".

    `exif_orientation` first turns a file or a PIL image upright as its metadata says.
    `reduced_decode` decodes a large JPEG at 1/2, 1/4 or 1/8 of its size where `transform` shrinks
    it anyway, which is faster and changes pixels slightly.
    """
    if not callable(transform):
        raise TypeError(f"transform must be callable, got {type(transform).__name__}")
    kernel.warn_if_missing()
    return Fused(transform, Options(exif_orientation, reduced_decode))
