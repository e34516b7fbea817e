"""Geometric operations with their parameters drawn, on a PIL image or a tensor."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

Size = tuple[int, int]  # width, height

BORDERS = ("constant", "edge", "reflect", "symmetric")


class InterpolationMode(Enum):
    """torchvision's filters. Its own enum, their names and Pillow's constants work as well."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"

    @classmethod
    def _missing_(cls, value: object) -> "InterpolationMode | None":
        if isinstance(value, int):
            value = Image.Resampling(value).name.lower()
        name = value.value if isinstance(value, Enum) else value
        return next((mode for mode in cls if mode.value == name), None)


def pillow_filter(interpolation: Any) -> Image.Resampling:
    return Image.Resampling[InterpolationMode(interpolation).name.removesuffix("_EXACT")]


def size_of(image: Any) -> Size:
    if isinstance(image, Image.Image):
        return image.size
    if isinstance(image, torch.Tensor) and image.ndim >= 2:
        return image.shape[-1], image.shape[-2]
    raise TypeError(f"expected a PIL image or a tensor of shape (..., H, W), got {type(image)}")


class Crop(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def size_after(self, size: Size) -> Size:
        return self.width, self.height

    def apply(self, image: Any) -> Any:
        right, bottom = self.left + self.width, self.top + self.height
        if isinstance(image, Image.Image):
            return image.crop((self.left, self.top, right, bottom))
        return image[..., self.top : bottom, self.left : right]


class Padding(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int
    border: str = "constant"
    fill: Any = 0

    def size_after(self, size: Size) -> Size:
        return size[0] + self.left + self.right, size[1] + self.top + self.bottom

    def apply(self, image: Any) -> Any:
        sides = left, top, right, bottom = self.left, self.top, self.right, self.bottom
        if self.border != "constant":
            return self._repeat(image)
        if isinstance(image, Image.Image):
            levels = levels_of(self.fill, len(image.getbands()))
            return ImageOps.expand(image, sides, levels if len(levels) > 1 else levels[0])
        if not isinstance(self.fill, Sequence):
            return torch.nn.functional.pad(image, (left, right, top, bottom), value=self.fill)
        planes = zip(image.unbind(-3), levels_of(self.fill, image.shape[-3], float), strict=True)
        return torch.stack([self._replace(fill=fill).apply(plane) for plane, fill in planes], -3)

    def _repeat(self, image: Any) -> Any:
        def positions(length: int, before: int, after: int) -> np.ndarray:
            kept = np.arange(max(-before, 0), length - max(-after, 0))
            mode: Any = self.border
            return np.pad(kept, (max(before, 0), max(after, 0)), mode)

        width, height = size_of(image)
        rows = positions(height, self.top, self.bottom)
        columns = positions(width, self.left, self.right)
        if isinstance(image, torch.Tensor):
            return image[..., torch.from_numpy(rows), :][..., torch.from_numpy(columns)]
        padded = Image.fromarray(np.asarray(image)[rows][:, columns])
        if palette := image.getpalette():
            padded.putpalette(palette)
        return padded


def levels_of(fill: Any, channels: int, kind: type = int) -> tuple[Any, ...]:
    """A fill colour, given as None, a number or a sequence, as one value per channel."""
    values = list(fill) if isinstance(fill, Sequence) else [fill or 0]
    if len(values) not in (1, channels):
        raise ValueError(f"fill={fill!r} does not suit an image of {channels} channels")
    return tuple(kind(value) for value in values) * (channels // len(values))


class Resample(NamedTuple):
    width: int
    height: int
    interpolation: Any
    antialias: bool | None = True

    def size_after(self, size: Size) -> Size:
        return self.width, self.height

    def apply(self, image: Any) -> Any:
        mode = InterpolationMode(self.interpolation)
        if size_of(image) == (self.width, self.height):
            return image
        if isinstance(image, Image.Image):
            return image.resize((self.width, self.height), pillow_filter(mode))
        exact = image if image.dtype in (torch.float32, torch.float64) else image.float()
        resized = torch.nn.functional.interpolate(
            exact.reshape(1, -1, *image.shape[-2:]),
            (self.height, self.width),
            mode=mode.value,
            antialias=bool(self.antialias) and "nearest" not in mode.value,
        ).reshape(*image.shape[:-2], self.height, self.width)
        if image.dtype == torch.uint8:
            resized = resized.clamp(0, 255)
        return (resized if image.is_floating_point() else resized.round()).to(image.dtype)


class Flip(NamedTuple):
    vertical: bool

    def size_after(self, size: Size) -> Size:
        return size

    def apply(self, image: Any) -> Any:
        if isinstance(image, torch.Tensor):
            return image.flip(-2 if self.vertical else -1)
        return ImageOps.flip(image) if self.vertical else ImageOps.mirror(image)


Operation = Crop | Padding | Resample | Flip
