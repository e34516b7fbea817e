"""Transforms that move pixels."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from . import checks
from .base import Transform
from .draws import Draws
from .operations import (
    BORDERS,
    Crop,
    Flip,
    InterpolationMode,
    Operation,
    Padding,
    Resample,
    Size,
    size_of,
)

_AREA_ATTEMPTS = 10


class Geometry(Transform):
    def __call__(self, image: Any) -> Any:
        for operation in self._draw(Draws(), *size_of(image)):
            image = operation.apply(image)
        return image

    def _draw(self, draws: Draws, width: int, height: int) -> list[Operation]:
        """Makes torchvision's draws, in its order, for one image."""
        raise NotImplementedError

    def _size_after(self, size: Size | None) -> Size | None:
        """The size of every result, given that of every input. None where sizes vary."""
        return size

    def _fill(self) -> Any:
        """The colour of pixels that this may add, or None."""
        return None


class _Sized(Geometry):
    size: Sequence[int]

    def _size_after(self, size: Size | None) -> Size:
        return self.size[1], self.size[0]


def _sides(size: int | Sequence[int]) -> list[int]:
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(n, Real) and n >= 1 for n in sides):
        raise ValueError(f"size must be a positive int or (height, width), got {size!r}")
    return [int(side) for side in sides]


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    sides = _sides(size)
    return sides[0], sides[-1]


class Resize(Geometry):
    """Resizes to (height, width), or the shorter side to `size` if that is one number."""

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        if size is None and max_size is None:
            raise ValueError("max_size must be given when size is None")
        if size is not None:
            sides = _sides(size)
            if max_size is not None and (len(sides) > 1 or max_size <= sides[0]):
                raise ValueError(f"max_size={max_size} needs one smaller size, got size={size!r}")
        self.size = size
        self.interpolation = InterpolationMode(interpolation)
        self.max_size = max_size
        self.antialias = antialias

    def _wanted(self) -> list[int]:
        return [0] if self.size is None else _sides(self.size)

    def _size_after(self, size: Size | None) -> Size | None:
        wanted = self._wanted()
        if len(wanted) == 2:
            return wanted[1], wanted[0]
        if size is None:
            return None
        short, long = sorted(size)
        if wanted[0]:
            short, long = wanted[0], int(wanted[0] * long / short)
        if self.max_size and (long > self.max_size or not wanted[0]):
            short, long = int(self.max_size * short / long), self.max_size
        return (short, long) if size[0] <= size[1] else (long, short)

    def _draw(self, draws: Draws, width: int, height: int) -> list[Operation]:
        size = self._size_after((width, height))
        assert size is not None
        return [Resample(*size, self.interpolation, self.antialias)]


class CenterCrop(_Sized):
    """Crops the middle. An image that is too small is padded with zeros."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = _height_and_width(size)

    def _draw(self, draws: Draws, width: int, height: int) -> list[Operation]:
        crop_height, crop_width = self.size
        more_x, more_y = max(crop_width - width, 0), max(crop_height - height, 0)
        left, top = (width + more_x - crop_width) / 2, (height + more_y - crop_height) / 2
        crop = Crop(round(left), round(top), crop_width, crop_height)
        if not (more_x or more_y):
            return [crop]
        return [Padding(more_x // 2, more_y // 2, (more_x + 1) // 2, (more_y + 1) // 2), crop]

    def _fill(self) -> Any:
        return 0


def padding_of(padding: int | Sequence[int], padding_mode: str, fill: Any) -> Padding:
    """Reads torchvision's padding: one number, (x, y) or (left, top, right, bottom)."""
    sides = list(padding) if isinstance(padding, Sequence) else [padding]
    if len(sides) not in (1, 2, 4) or not all(isinstance(side, Integral) for side in sides):
        raise ValueError(f"padding must be 1, 2 or 4 ints, got {padding!r}")
    if padding_mode not in BORDERS:
        raise ValueError(f"padding_mode must be one of {BORDERS}, got {padding_mode!r}")
    left, top, right, bottom = sides * (4 // len(sides))
    return Padding(left, top, right, bottom, padding_mode, fill)


class Pad(Geometry):
    """Pads by one number, (x, y) or (left, top, right, bottom). A negative number crops."""

    def __init__(
        self, padding: int | Sequence[int], fill: Any = 0, padding_mode: str = "constant"
    ) -> None:
        self.padding = padding
        self.fill = checks.fill_colour(fill)
        self.padding_mode = padding_mode
        self._padding()

    def _padding(self) -> Padding:
        return padding_of(self.padding, self.padding_mode, self.fill)

    def _size_after(self, size: Size | None) -> Size | None:
        return size and self._padding().size_after(size)

    def _draw(self, draws: Draws, width: int, height: int) -> list[Operation]:
        return [self._padding()]

    def _fill(self) -> Any:
        return (self.fill or 0) if self.padding_mode == "constant" else None


class RandomCrop(_Sized):
    """Pads, then crops at a random place."""

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Any = 0,
        padding_mode: str = "constant",
    ) -> None:
        self.size = _height_and_width(size)
        self.padding = padding
        self.pad_if_needed = pad_if_needed
        self.fill = fill
        self.padding_mode = padding_mode
        self._paddings()

    def _paddings(self) -> list[tuple[Padding, Size]]:
        """Each padding in turn, with the least size that it must reach."""
        given = padding_of(self.padding or 0, self.padding_mode, self.fill)
        if not self.pad_if_needed:
            return [(given, (0, 0))]
        return [(given, (0, 0)), (Padding(0, 0, 0, 0, *given[4:]), self._size_after(None))]

    def _corner(self, draws: Draws, spare_x: int, spare_y: int) -> tuple[int, int]:
        top, left = (draws.up_to(spare_y), draws.up_to(spare_x)) if spare_x or spare_y else (0, 0)
        return left, top

    def _draw(self, draws: Draws, width: int, height: int) -> list[Operation]:
        operations: list[Operation] = []
        for given, least in self._paddings():
            padded = given.size_after((width, height))
            x, y = max(least[0] - padded[0], 0), max(least[1] - padded[1], 0)
            sides = given.left + x, given.top + y, given.right + x, given.bottom + y
            if any(sides):
                operations.append(Padding(*sides, given.border, given.fill))
                width, height = operations[-1].size_after((width, height))
        crop_height, crop_width = self.size
        if crop_width > width or crop_height > height:
            raise ValueError(
                f"Required crop size {tuple(self.size)} is larger than input image size "
                f"{(height, width)}"
            )
        corner = self._corner(draws, width - crop_width, height - crop_height)
        return [*operations, Crop(*corner, crop_width, crop_height)]

    def _fill(self) -> Any:
        pads = self.padding or self.pad_if_needed
        return (self.fill or 0) if pads and self.padding_mode == "constant" else None


class RandomCropV2(RandomCrop):
    """RandomCrop as in v2: it pads once, and draws only along an axis that has room."""

    def _paddings(self) -> list[tuple[Padding, Size]]:
        paddings = super()._paddings()
        return [(paddings[0][0], paddings[-1][1])]

    def _corner(self, draws: Draws, spare_x: int, spare_y: int) -> tuple[int, int]:
        top = spare_y and draws.up_to(spare_y)
        return spare_x and draws.up_to(spare_x), top


class RandomResizedCrop(_Sized):
    """Crops a random share `scale` of the area, at a random `ratio`, and resizes it."""

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        if len(scale) != 2 or not 0 <= scale[0] <= scale[1]:
            raise ValueError(f"scale must be (least, most) and not negative, got {scale!r}")
        if len(ratio) != 2 or not 0 < ratio[0] <= ratio[1]:
            raise ValueError(f"ratio must be (least, most) and positive, got {ratio!r}")
        self.size = _height_and_width(size)
        self.scale = scale
        self.ratio = ratio
        self.interpolation = InterpolationMode(interpolation)
        self.antialias = antialias

    def _draw_crop(self, draws: Draws, width: int, height: int) -> Crop:
        for _ in range(_AREA_ATTEMPTS):
            area = width * height * draws.uniform(*self.scale)
            ratio = draws.log_uniform(*self.ratio)
            part_x, part_y = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < part_x <= width and 0 < part_y <= height:
                top = draws.up_to(height - part_y)
                return Crop(draws.up_to(width - part_x), top, part_x, part_y)
        part_x, part_y = width, height
        if width / height < self.ratio[0]:
            part_y = round(width / self.ratio[0])
        elif width / height > self.ratio[1]:
            part_x = round(height * self.ratio[1])
        return Crop((width - part_x) // 2, (height - part_y) // 2, part_x, part_y)

    def _resample(self) -> Resample:
        return Resample(self.size[1], self.size[0], self.interpolation, self.antialias)

    def _draw(self, draws: Draws, width: int, height: int) -> list[Operation]:
        return [self._draw_crop(draws, width, height), self._resample()]


class _RandomFlip(Geometry):
    _vertical: bool

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.probability(p)

    def _draw(self, draws: Draws, width: int, height: int) -> list[Operation]:
        return [Flip(self._vertical)] if draws.chance(self.p) else []


class RandomHorizontalFlip(_RandomFlip):
    """Mirrors left and right with probability `p`."""

    _vertical = False


class RandomVerticalFlip(_RandomFlip):
    """Mirrors top and bottom with probability `p`."""

    _vertical = True
