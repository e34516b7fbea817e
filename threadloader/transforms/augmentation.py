"""Transforms that draw effects: changes of colour, blurs, warps and erasing."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from PIL import Image

from . import checks
from .base import Transform
from .draws import Draws
from .effects import kinds, pillow, tensors
from .operations import InterpolationMode, Size, size_of

Span = float | Sequence[float]

_ERASE_ATTEMPTS = 10


class Augmentation(Transform):
    _draws_as_v2 = False

    def __call__(self, image: Any) -> Any:
        if isinstance(image, Image.Image):
            for effect in self._draw(Draws(), image.size, len(image.getbands())):
                image = pillow.apply(effect, image)
        elif isinstance(image, torch.Tensor) and image.ndim >= 3:
            for effect in self._draw(Draws(), size_of(image), image.shape[-3]):
                image = tensors.apply(effect, image)
        else:
            found = f"shape {tuple(image.shape)}" if torch.is_tensor(image) else type(image)
            raise TypeError(f"expected a PIL image or a tensor (..., C, H, W), got {found}")
        return image

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        """Makes torchvision's calls to torch's generator, in its order, for one image."""
        raise NotImplementedError


def _jitter_span(name: str, value: Span | None) -> tuple[float, float] | None:
    if value is None:
        return None
    neutral, least, most = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
    if isinstance(value, Real):
        low, high = checks.either_way(name, value)
        value = (low, high) if name == "hue" else (max(1 + low, 0), 1 + high)
    span = checks.span(name, value, least, most)
    return None if span == (neutral, neutral) else span


class ColorJitter(Augmentation):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order."""

    def __init__(
        self,
        brightness: Span | None = 0,
        contrast: Span | None = 0,
        saturation: Span | None = 0,
        hue: Span | None = 0,
    ) -> None:
        self.brightness = _jitter_span("brightness", brightness)
        self.contrast = _jitter_span("contrast", contrast)
        self.saturation = _jitter_span("saturation", saturation)
        self.hue = _jitter_span("hue", hue)

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        order = draws.permutation(4)
        effects = [
            span and kind(draws.uniform(*span))
            for kind, span in (
                (kinds.Brightness, self.brightness),
                (kinds.Contrast, self.contrast),
                (kinds.Saturation, self.saturation),
                (kinds.Hue, self.hue),
            )
        ]
        return [effect for index in order if (effect := effects[index])]


class Grayscale(Augmentation):
    """Keeps only the brightness, in one channel or three equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        if num_output_channels not in (1, 3):
            raise ValueError(f"num_output_channels must be 1 or 3, got {num_output_channels!r}")
        self.num_output_channels = num_output_channels

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        return [kinds.Gray(self.num_output_channels)]


class RandomGrayscale(Augmentation):
    """Turns the image gray with probability `p`, keeping its number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        self.p = checks.probability(p)

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        if channels not in (1, 3):
            raise ValueError(f"RandomGrayscale takes an image of 1 or 3 channels, got {channels}")
        return [kinds.Gray(channels)] if draws.chance(self.p) else []


class RandomSolarize(Augmentation):
    """Inverts every value at or above `threshold`, with probability `p`."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = checks.number("threshold", threshold)
        self.p = checks.probability(p)

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        # v1 compares these two as doubles.
        applies = draws.chance(self.p) if self._draws_as_v2 else draws.is_below(self.p)
        return [kinds.Solarize(self.threshold)] if applies else []


class GaussianBlur(Augmentation):
    """Blurs with a random `sigma`. `kernel_size` is one odd number or (width, height)."""

    def __init__(self, kernel_size: int | Sequence[int], sigma: Span = (0.1, 2.0)) -> None:
        given = kernel_size if isinstance(kernel_size, Sequence) else [kernel_size]
        sides = checks.numbers("kernel_size", given, 1, 2)
        if any(side < 1 or side % 2 != 1 for side in sides):
            raise ValueError(f"kernel_size must be odd and positive, got {kernel_size!r}")
        self.kernel_size = int(sides[0]), int(sides[-1])
        self.sigma = checks.positive_span(
            "sigma", [sigma] * 2 if isinstance(sigma, Real) else sigma
        )

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        return [kinds.Blur(self.kernel_size, draws.uniform(*self.sigma))]


class RandomRotation(Augmentation):
    """Turns anticlockwise by a random angle. With `expand` the image grows to hold its corners."""

    def __init__(
        self,
        degrees: Span,
        interpolation: Any = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = 0,
    ) -> None:
        self.degrees = checks.span("degrees", checks.either_way("degrees", degrees))
        self.interpolation = checks.warp_filter(interpolation)
        self.expand = expand
        self.center = None if center is None else checks.numbers("center", center, 2)
        self.fill = checks.fill_colour(fill)

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        angle, mode = -draws.uniform(*self.degrees), InterpolationMode(self.interpolation)
        return [kinds.Rotate(mode, self.fill, angle, center=self.center, expand=self.expand)]


class RandomAffine(Augmentation):
    """Turns, shifts, scales and shears at random. `translate` is in shares of width and height."""

    def __init__(
        self,
        degrees: Span,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: Span | None = None,
        interpolation: Any = InterpolationMode.NEAREST,
        fill: Any = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = checks.span("degrees", checks.either_way("degrees", degrees))
        self.translate = None if translate is None else checks.numbers("translate", translate, 2)
        if not all(0 <= share <= 1 for share in self.translate or ()):
            raise ValueError(f"translate must be shares between 0 and 1, got {translate!r}")
        self.scale = None if scale is None else checks.positive_span("scale", scale)
        shear = checks.either_way("shear", shear)
        self.shear = None if shear is None else checks.numbers("shear", shear, 2, 4)
        self._shear_spans()
        self.interpolation = checks.warp_filter(interpolation)
        self.fill = checks.fill_colour(fill)
        self.center = None if center is None else checks.numbers("center", center, 2)

    def _shear_spans(self) -> list[tuple[float, float]]:
        ends = self.shear or ()
        return [checks.span("shear", ends[start : start + 2]) for start in range(0, len(ends), 2)]

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        angle, x, y = draws.uniform(*self.degrees), 0, 0
        if self.translate:
            reaches = self.translate[0] * size[0], self.translate[1] * size[1]
            x, y = (round(draws.uniform(-reach, reach)) for reach in reaches)
        scale = draws.uniform(*self.scale) if self.scale else 1.0
        shears = [draws.uniform(*span) for span in self._shear_spans()] + [0.0, 0.0]
        mode, shear = InterpolationMode(self.interpolation), (shears[0], shears[1])
        return [
            kinds.Warp(mode, self.fill, angle, (x, y), scale, shear, self.center, self._draws_as_v2)
        ]


class RandomErasing(Augmentation):
    """With probability `p`, fills a random rectangle with `value`, or with noise for "random".

    The input is never changed, even with `inplace`.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Span | str = 0,
        inplace: bool = False,
    ) -> None:
        if isinstance(value, str):
            if value != "random":
                raise ValueError(f"value must be numbers or 'random', got {value!r}")
        else:
            values = value if isinstance(value, Sequence) else [value]
            checks.numbers("value", values, max(len(values), 1))
        self.p = checks.probability(p)
        self.scale = checks.span("scale", scale, 0, 1)
        self.ratio = checks.positive_span("ratio", ratio)
        self.value = value
        self.inplace = inplace

    def _draw_values(self, draws: Draws, channels: int, rows: int, columns: int) -> torch.Tensor:
        if isinstance(self.value, str):
            return draws.normal(channels, rows, columns)
        values = self.value if isinstance(self.value, Sequence) else [self.value]
        if len(values) not in (1, channels):
            raise ValueError(f"value={self.value!r} does not suit an image of {channels} channels")
        return torch.tensor([*map(float, values)], device="cpu").view(-1, 1, 1)

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        if not draws.chance(self.p):
            return []
        width, height = size
        for _ in range(_ERASE_ATTEMPTS):
            area = width * height * draws.uniform(*self.scale)
            ratio = draws.log_uniform(*self.ratio)
            rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if rows < height and columns < width:
                values = self._draw_values(draws, channels, rows, columns)
                top, left = draws.up_to(height - rows), draws.up_to(width - columns)
                return [kinds.Erase(slice(top, top + rows), slice(left, left + columns), values)]
        return []
