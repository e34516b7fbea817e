"""Shortcuts for Pillow's functions, which return pending images.

Each has the signature of the function that it stands for, and room for arguments that a later
Pillow may add. It takes only plain arguments: anything else is Pillow's to accept or to refuse.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from ...transforms.operations import Padding
from .. import instructions, pending, probes
from ..image import DeferredImage
from ..pending import MODES, MOVABLE, derive, has_transparency, info_of, moved, pixels_of
from ..program import MAX_BLUR_RADIUS, Opcode, encode
from .diverting import shortcuts

_WHOLE = frozenset({int, np.int64, np.int32, Image.Resampling, Image.Transpose, Image.Transform})
_REAL = _WHOLE | {float, np.float64, np.float32}
_MOST_NUMBER = 1 << 16
_MOST_PIXELS = 1 << 26  # of a result. Beyond that, Pillow's limits and errors come near.
_AFFINE = Image.Transform.AFFINE
_FILTERS = frozenset(range(8)) & frozenset(Image.Resampling)


def _are(kinds: frozenset[Any], count: int, values: Any) -> bool:
    """Whether `values` is a tuple or a list of so many moderate numbers."""
    if type(values) not in (tuple, list) or len(values) != count:
        return False
    for value in values:
        if type(value) not in kinds or not -_MOST_NUMBER < value < _MOST_NUMBER:
            return False
    return True


def _is_size(size: Any) -> bool:
    return _are(_WHOLE, 2, size) and min(size) > 0 and int(size[0]) * int(size[1]) <= _MOST_PIXELS


def _pixels_for(operation: str, image: Any) -> DeferredImage | None:
    is_possible = isinstance(image, Image.Image) and probes.is_exact(operation)
    return pixels_of(image) if is_possible else None


def _fromarray(obj: Any = None, mode: Any = None, **others: Any) -> Image.Image | None:
    """Pillow copies an RGB array too. A grey one it shares."""
    if others or mode is not None or type(obj) is not np.ndarray or obj.dtype != np.uint8:
        return None
    if obj.shape[2:] != (3,) or not 0 < obj.size < _MOST_PIXELS:
        return None
    pending.note_source(obj.size)
    return derive(None, DeferredImage.of_pixels(obj.copy()))


def _convert(image: Any, mode: Any = None, *more: Any, **others: Any) -> Image.Image | None:
    if more or others or type(mode) is not str or mode not in MODES:
        return None
    if mode == image.mode:
        return pending.copy(image)
    if mode == "RGB":
        pixels = pixels_of(image, False, (*MOVABLE, "RGBA"))
    else:
        pixels = pixels_of(image, may_copy=False) if probes.is_exact("grey") else None
    if not pixels or has_transparency(image):  # of which loading may have found a chunk
        return None
    return derive(info_of(image), pixels.convert(mode))


def _crop(image: Any, box: Any = None, *more: Any, **others: Any) -> Image.Image | None:
    if more or others or not _are(_REAL, 4, box):
        return None
    left, top, right, bottom = map(int, map(round, box))
    size = right - left, bottom - top
    x, y = max(left, 0), max(top, 0)
    width, height = min(right, image.size[0]) - x, min(bottom, image.size[1]) - y
    limit = min(Image.MAX_IMAGE_PIXELS or math.inf, _MOST_PIXELS)
    if width < 1 or height < 1 or size[0] * size[1] > limit:
        return None
    pixels = pixels_of(image, False, MOVABLE)
    if pixels is None:
        return None
    pixels = pixels.then(encode(Opcode.CROP, x, y, width, height), (width, height))
    if pixels.size != size:  # what lies outside is black
        sides = x - left, y - top, right - x - width, bottom - y - height
        pixels = pixels.then(encode(Opcode.PAD, *sides), size)
    return moved(image, pixels)


def _transpose(image: Any, method: Any = None, *more: Any, **others: Any) -> Image.Image | None:
    if more or others or type(method) not in _WHOLE or not 0 <= method <= 6:
        return None
    pixels = pixels_of(image, False, MOVABLE)
    return moved(image, pixels.transpose(method)) if pixels else None


def _resize(
    image: Any,
    size: Any = None,
    resample: Any = None,
    box: Any = None,
    reducing_gap: Any = None,
    **others: Any,
) -> Image.Image | None:
    resample = Image.Resampling.BICUBIC if resample is None else resample
    if others or not _is_size(size) or type(resample) not in _WHOLE or resample not in _FILTERS:
        return None
    size, (width, height) = (int(size[0]), int(size[1])), image.size
    resample = Image.Resampling.NEAREST if image.mode == "P" else resample
    if box is None:
        box = 0, 0, width, height
    elif not (resample and _are(_REAL, 4, box)) or height > 100 * width:  # see PassOrder
        return None
    else:
        box = np.array(box, np.float32).tolist()
    across, down = box[2] - box[0], box[3] - box[1]
    if min(box) < 0 or min(across, down) <= 0 or box[2] > width or box[3] > height:
        return None
    reduction = max(across / size[0], down / size[1], 2) / 1.99  # from which Pillow reduces first
    if reducing_gap is not None and not (type(reducing_gap) in _REAL and reducing_gap >= reduction):
        return None
    if (across, down) == size or not probes.is_exact("resize"):  # Pillow then copies or crops
        return None
    # With the nearest filter, Pillow is as quick as the kernel on pixels that it has.
    pixels = pixels_of(image, bool(resample), MOVABLE)
    return moved(image, pixels.resize(size, resample, box)) if pixels else None


def _point(image: Any, lut: Any = None, mode: Any = None, **others: Any) -> Image.Image | None:
    if others or mode is not None or image.mode not in MODES:
        return None
    if type(lut) is FunctionType:
        image.load()
        return image.point([lut(level) for level in range(256)] * len(image.mode))
    try:
        table = bytes(lut) if type(lut) in (list, tuple) else b""
    except (TypeError, ValueError):  # not whole levels
        return None
    pixels = _pixels_for("point", image) if len(table) == 256 * len(image.mode) else None
    return derive(info_of(image), pixels.point(table)) if pixels else None


def _filter(image: Any, filter: Any = None, *more: Any, **others: Any) -> Image.Image | None:
    kind = type(filter)
    if more or others or kind not in (ImageFilter.GaussianBlur, ImageFilter.BoxBlur):
        return None
    radius = filter.radius
    if type(radius) not in (int, float, np.float64) or not 0 <= radius <= MAX_BLUR_RADIUS:
        return None
    pixels = _pixels_for("blur", image)
    return (
        derive(info_of(image), pixels.blur(radius, kind is ImageFilter.GaussianBlur))
        if pixels
        else None
    )


def _transform(
    image: Any,
    size: Any = None,
    method: Any = None,
    data: Any = None,
    resample: Any = Image.Resampling.NEAREST,
    fill: Any = 1,
    fillcolor: Any = None,
    **others: Any,
) -> Image.Image | None:
    if others or not (_is_size(size) and _are(_REAL, 6, data) and probes.is_exact("warp")):
        return None
    if type(size) is not tuple or not _are(_WHOLE, 2, (method, resample)) or method != _AFFINE:
        return None
    is_colour = fillcolor is None or _is_colour(fillcolor)
    if resample not in (0, 2, 3) or not is_colour or image.mode not in MODES:
        return None
    colour, pixels = _colour(image.mode, fillcolor or 0), pixels_of(image)
    if not pixels:
        return None
    size, matrix = (int(size[0]), int(size[1])), list(map(float, data))
    return derive(info_of(image), pixels.transform(size, method, matrix, resample, colour))


def _expand(image: Any = None, border: Any = 0, fill: Any = 0, **others: Any) -> Image.Image | None:
    if others or not isinstance(image, Image.Image) or image.mode not in MODES or image.palette:
        return None
    sides = (border * 2 if len(border) == 2 else border) if type(border) is tuple else (border,) * 4
    is_plain = _are(_WHOLE, 4, sides) and min(sides) >= 0 and _is_colour(fill)
    if not is_plain or has_transparency(image):
        return None
    padding = Padding._make((*map(int, sides), "constant", _colour(image.mode, fill)))
    size = padding.size_after(image.size)
    pixels = pixels_of(image, may_copy=False) if _is_size(size) else None
    return derive(None, pixels.then(instructions.padding(padding), size)) if pixels else None


def _is_colour(colour: Any) -> bool:
    levels = colour if type(colour) is tuple else [colour]
    return type(colour) is str or _are(_WHOLE, len(levels), levels)


@lru_cache(maxsize=256)
def _colour(mode: str, colour: Any) -> Any:
    return Image.new(mode, (1, 1), colour).getpixel((0, 0))


def _tobytes(image: Any, *more: Any, **others: Any) -> bytes | None:
    """The shortcut for `tobytes`, which numpy, pickle and == all call."""
    pixels = None if more or others else pixels_of(image, False, (*MOVABLE, "RGBA"))
    return pixels.to_array().tobytes() if pixels else None


def _solarize(image: Any = None, threshold: Any = 128, **others: Any) -> Image.Image | None:
    if others or type(threshold) is not int or not (pixels := _pixels_for("point", image)):
        return None
    return derive(info_of(image), pixels.then(encode(Opcode.SOLARIZE, min(max(threshold, 0), 256))))


def _invert(image: Any = None, **others: Any) -> Image.Image | None:
    return None if others else _solarize(image, 0)


def _posterize(image: Any = None, bits: Any = None, **others: Any) -> Image.Image | None:
    is_plain = not others and type(bits) is int and 1 <= bits <= 8
    if not (pixels := _pixels_for("point", image) if is_plain else None):
        return None
    return derive(info_of(image), pixels.then(encode(Opcode.POSTERIZE, 256 - (256 >> bits))))


def _getexif(image: Any) -> Image.Exif | None:
    if not pending.lacks_tags(image) or image._exif is not None:
        return None
    image._exif = exif = Image.Exif()
    exif._loaded = True
    return exif


def _autocontrast(image: Any = None, cutoff: Any = 0, *more: Any, **others: Any) -> Any:
    is_plain = not (more or others) and type(cutoff) is int and cutoff == 0
    pixels = _pixels_for("autocontrast", image) if is_plain else None
    return derive(info_of(image), pixels.autocontrast()) if pixels else None


def _equalize(image: Any = None, *more: Any, **others: Any) -> Image.Image | None:
    pixels = None if more or others else _pixels_for("equalize", image)
    return derive(info_of(image), pixels.equalize()) if pixels else None


_IN_IMAGE: dict[str, Callable[..., Any]] = {
    "fromarray": _fromarray,
    "Image.copy": pending.copy,
    "Image.convert": _convert,
    "Image.crop": _crop,
    "Image.transpose": _transpose,
    "Image.resize": _resize,
    "Image.point": _point,
    "Image.filter": _filter,
    "Image.transform": _transform,
    "Image.tobytes": _tobytes,
}
_IN_IMAGE_OPS: dict[str, Callable[..., Any]] = {
    "solarize": _solarize,
    "invert": _invert,
    "posterize": _posterize,
    "expand": _expand,
    "autocontrast": _autocontrast,
    "equalize": _equalize,
}

shortcuts("PIL.Image", _IN_IMAGE, "They add to a deferred image's operations.")
shortcuts("PIL.ImageOps", _IN_IMAGE_OPS, "They add to a deferred image's operations.")
shortcuts(
    "PIL.Image",
    {"Image.getexif": _getexif},
    "It needs no parser for a file that has no tags.",
    needs=["Image.getexif:_exif", "Image.getexif:_loaded"],
)
