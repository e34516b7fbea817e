"""The effects: plain records of what to do to one image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..operations import InterpolationMode, Size

Matrix = tuple[float, float, float, float, float, float]


class Effect:
    pass


@dataclass
class Brightness(Effect):
    factor: float


@dataclass
class Contrast(Effect):
    factor: float


@dataclass
class Saturation(Effect):
    factor: float


@dataclass
class Sharpness(Effect):
    factor: float


@dataclass
class Hue(Effect):
    turns: float

    @property
    def steps(self) -> int:
        """What to add to an 8-bit hue, which wraps around."""
        return int(self.turns * 255) % 256


@dataclass
class Gray(Effect):
    channels: int


@dataclass
class Posterize(Effect):
    bits: int

    @property
    def mask(self) -> int:
        return 256 - (256 >> self.bits)


@dataclass
class Solarize(Effect):
    threshold: float
    in_levels: bool = False  # out of 255 whatever the dtype, and not in the image's own values


class Invert(Effect):
    pass


class AutoContrast(Effect):
    pass


class Equalize(Effect):
    pass


@dataclass
class Blur(Effect):
    size: Size
    sigma: float


@dataclass
class Erase(Effect):
    rows: slice
    columns: slice
    values: torch.Tensor  # broadcasts to (C, rows, columns)


@dataclass
class Warp(Effect):
    """Shears, turns clockwise and scales about `center`, then shifts. Angles are in degrees."""

    interpolation: InterpolationMode
    fill: Any
    angle: float = 0.0
    shift: tuple[int, int] = (0, 0)
    scale: float = 1.0
    shear: tuple[float, float] = (0.0, 0.0)
    center: Sequence[float] | None = None
    sums_as_v2: bool = False  # the last bit decides for a point on the line between two pixels

    def is_shift(self) -> bool:
        return not self.angle and self.scale == 1 and not any(self.shear)

    def matrix(self, size: Size) -> Matrix:
        """The matrix that maps a point of the result to its source. Pixel centres lie at halves."""
        turn, shear_x, shear_y = map(math.radians, (self.angle, *self.shear))
        along = math.cos(turn - shear_y) / math.cos(shear_y)
        across = math.sin(turn - shear_y) / math.cos(shear_y)
        xx = (math.cos(turn) - across * math.tan(shear_x)) / self.scale
        xy = (math.sin(turn) + along * math.tan(shear_x)) / self.scale
        yx, yy = -across / self.scale, along / self.scale
        pivot_x, pivot_y = self.center or (size[0] / 2, size[1] / 2)
        x, y = pivot_x + self.shift[0], pivot_y + self.shift[1]
        if self.sums_as_v2:
            return xx, xy, pivot_x - xx * x - xy * y, yx, yy, pivot_y - yx * x - yy * y
        return xx, xy, pivot_x - (xx * x + xy * y), yx, yy, pivot_y - (yx * x + yy * y)


@dataclass
class Rotate(Warp):
    """A pure turn, for which Pillow has a call of its own that rounds differently."""

    expand: bool = False
