"""Transforms that pick their effects from a menu of named operations."""

import math
from functools import lru_cache
from typing import Any

import torch

from . import checks
from .augmentation import Augmentation
from .draws import Draws
from .effects import kinds
from .operations import InterpolationMode, Size
from .policies import AutoAugmentPolicy, sub_policies

_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS = {
    "Brightness": kinds.Brightness,
    "Color": kinds.Saturation,
    "Contrast": kinds.Contrast,
    "Sharpness": kinds.Sharpness,
}
_FIXED = {"AutoContrast": kinds.AutoContrast, "Equalize": kinds.Equalize, "Invert": kinds.Invert}
SIGNED = (*_WARPS, *_BLENDS)
_COMMON = (*SIGNED, "Posterize", "Solarize", "AutoContrast", "Equalize")
_POLICY_BINS = 10


@lru_cache(maxsize=1024)
def _ramp(first: float, last: float, bins: int) -> list[float]:
    """Returns evenly spaced magnitudes, made by torch: a last bit can decide a pixel or level."""
    return torch.linspace(first, last, bins, device="cpu").tolist()


class FromMenu(Augmentation):
    _menu: tuple[str, ...] = ("Identity", *_COMMON)
    _most_shear, _most_angle, _most_blend, _most_bits_lost = 0.3, 30.0, 0.9, 4

    def __init__(self, interpolation: Any, fill: Any) -> None:
        self.interpolation = checks.warp_filter(interpolation)
        self.fill = checks.fill_colour(fill)

    def _most_shift(self, side: int) -> float:
        return 150 / 331 * side

    def _magnitudes(self, name: str, bins: int, size: Size) -> list[float] | None:
        match name:
            case "ShearX" | "ShearY":
                return _ramp(0, self._most_shear, bins)
            case "TranslateX" | "TranslateY":
                return _ramp(0, self._most_shift(size[name == "TranslateY"]), bins)
            case "Rotate":
                return _ramp(0, self._most_angle, bins)
            case "Posterize":
                return [8 - round(self._most_bits_lost * n / (bins - 1)) for n in range(bins)]
            case "Solarize":
                return _ramp(1 if self._draws_as_v2 else 255, 0, bins)
        return _ramp(0, self._most_blend, bins) if name in _BLENDS else None

    def _draw_sign(self, draws: Draws, name: str) -> int:
        if name not in SIGNED:
            return 1
        return -1 if (draws.chance(0.5, True) if self._draws_as_v2 else draws.up_to(1)) else 1

    def _draw_name(self, draws: Draws) -> str:
        return self._menu[draws.up_to(len(self._menu) - 1)]

    def _effects(self, name: str, magnitude: float) -> list[kinds.Effect]:
        how = InterpolationMode(self.interpolation), self.fill
        match name:
            case "Identity":
                return []
            case "ShearX" | "ShearY":
                angle = math.degrees(math.atan(magnitude))
                shear = (angle, 0.0) if name == "ShearX" else (0.0, angle)
                return [kinds.Warp(*how, shear=shear, center=(0, 0))]
            case "TranslateX":
                return [kinds.Warp(*how, shift=(int(magnitude), 0))]
            case "TranslateY":
                return [kinds.Warp(*how, shift=(0, int(magnitude)))]
            case "Rotate":
                return [kinds.Rotate(*how, angle=-magnitude)]
            case "Posterize":
                return [kinds.Posterize(int(magnitude))]
            case "Solarize":
                return [kinds.Solarize(magnitude * (255 if self._draws_as_v2 else 1), True)]
        return [_BLENDS[name](1 + magnitude) if name in _BLENDS else _FIXED[name]()]


class RandAugment(FromMenu):
    """`num_ops` random operations at one `magnitude` (Cubuk et al., 2020)."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = InterpolationMode.NEAREST,
        fill: Any = None,
    ) -> None:
        self.num_ops = checks.whole_number("num_ops", num_ops, 0)
        self.num_magnitude_bins = checks.whole_number("num_magnitude_bins", num_magnitude_bins, 2)
        self.magnitude = checks.whole_number("magnitude", magnitude, 0, num_magnitude_bins - 1)
        super().__init__(interpolation, fill)

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        return [each for _ in range(self.num_ops) for each in self._draw_one(draws, size, channels)]

    def _draw_one(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        name = self._draw_name(draws)
        magnitudes = self._magnitudes(name, self.num_magnitude_bins, size)
        magnitude = magnitudes[self.magnitude] if magnitudes else 0
        return self._effects(name, magnitude * self._draw_sign(draws, name))


class TrivialAugmentWide(FromMenu):
    """One random operation at a random magnitude (Müller and Hutter, 2021)."""

    _most_shear, _most_angle, _most_blend, _most_bits_lost = 0.99, 135.0, 0.99, 6

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Any = InterpolationMode.NEAREST,
        fill: Any = None,
    ) -> None:
        self.num_magnitude_bins = checks.whole_number("num_magnitude_bins", num_magnitude_bins, 2)
        super().__init__(interpolation, fill)

    def _most_shift(self, side: int) -> float:
        return 32

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        name = self._draw_name(
            draws,
        )
        magnitudes = self._magnitudes(name, self.num_magnitude_bins, size)
        magnitude = magnitudes[draws.up_to(len(magnitudes) - 1)] if magnitudes else 0
        return self._effects(name, magnitude * self._draw_sign(draws, name))


class AutoAugment(FromMenu):
    """One of the 25 pairs of operations that were learnt for a dataset (Cubuk et al., 2019)."""

    _menu = (*_COMMON, "Invert")

    def __init__(
        self,
        policy: Any = AutoAugmentPolicy.IMAGENET,
        interpolation: Any = InterpolationMode.NEAREST,
        fill: Any = None,
    ) -> None:
        self.policy = AutoAugmentPolicy(policy)
        super().__init__(interpolation, fill)

    def _draw(self, draws: Draws, size: Size, channels: int) -> list[kinds.Effect]:
        pairs = sub_policies(AutoAugmentPolicy(self.policy))
        pair = pairs[draws.up_to(len(pairs) - 1)]
        if not self._draws_as_v2:  # v1 draws for both operations first, whether it needs to or not
            applies = [draws.chance(p, or_equal=True) for _, p, _ in pair]
            signs = [draws.up_to(1) for _ in pair]
        effects = []
        for place, (name, p, strength) in enumerate(pair):
            if not (draws.chance(p, or_equal=True) if self._draws_as_v2 else applies[place]):
                continue
            magnitudes = self._magnitudes(name, _POLICY_BINS, size)
            magnitude = magnitudes[strength] if magnitudes and strength is not None else 0
            if name in SIGNED:
                magnitude *= (
                    self._draw_sign(draws, name) if self._draws_as_v2 else signs[place] or -1
                )
            effects += self._effects(name, magnitude)
        return effects
