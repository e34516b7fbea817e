"""Checks of arguments. Each returns the value in a plain form, or names the argument."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from .operations import InterpolationMode


def probability(p: Any) -> float:
    if not isinstance(p, Real) or not 0 <= float(p) <= 1:
        raise ValueError(f"p must be between 0 and 1, got {p!r}")
    return float(p)


def number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise TypeError(f"{name} must be a finite number, got {value!r}")
    return float(value)


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an int {limits}, got {value!r}")
    return int(value)


def numbers(name: str, values: Any, *lengths: int) -> tuple[float, ...]:
    if not isinstance(values, Sequence) or not all(isinstance(each, Real) for each in values):
        raise TypeError(f"{name} must be a sequence of numbers, got {values!r}")
    if len(values) not in lengths or not all(map(math.isfinite, values)):
        count = " or ".join(map(str, lengths))
        raise ValueError(f"{name} must have {count} finite numbers, got {values!r}")
    return tuple(map(float, values))


def span(
    name: str, values: Any, least: float = -math.inf, most: float = math.inf
) -> tuple[float, float]:
    low, high = numbers(name, values, 2)
    if not least <= low <= high <= most:
        raise ValueError(f"{name} must be (least, most) within {least} and {most}, got {values!r}")
    return low, high


def positive_span(name: str, values: Any) -> tuple[float, float]:
    low, high = numbers(name, values, 2)
    if not 0 < low <= high:
        raise ValueError(f"{name} must be (least, most) and positive, got {values!r}")
    return low, high


def either_way(name: str, value: Any) -> Any:
    """Checks a range. A single number stands for the span from minus to plus that number."""
    if not isinstance(value, Real):
        return value
    if value < 0:
        raise ValueError(f"{name} must not be negative when it is one number, got {value!r}")
    return -float(value), float(value)


def fill_colour(fill: Any) -> Any:
    values = fill if isinstance(fill, Sequence) else [fill]
    if fill is not None and not (values and all(isinstance(each, Real) for each in values)):
        raise TypeError(f"fill must be a number, one for each channel or None, got {fill!r}")
    return fill


def warp_filter(interpolation: Any) -> InterpolationMode:
    modes = InterpolationMode
    try:
        mode = modes(interpolation)
    except ValueError:
        mode = None
    if mode is None or mode in (modes.BOX, modes.HAMMING, modes.LANCZOS):
        raise ValueError(f"interpolation must be nearest, bilinear or bicubic, got {interpolation}")
    return mode
