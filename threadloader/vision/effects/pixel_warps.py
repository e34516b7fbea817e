"""Warps contiguous uint8 pixels of shape (H, W, 3) as Pillow would, or as torch would."""

from functools import cache

import cv2
import numpy as np
from PIL import Image

from ..operations import InterpolationMode, levels_of
from . import kinds, pillow

_MAX_SIDE = 32766  # OpenCV holds coordinates in 16 bits
_DOUBT = 1e-10


def warp(pixels: np.ndarray, effect: kinds.Warp, on_tensor: bool) -> np.ndarray:
    height, width = pixels.shape[:2]
    matrix, fill = effect.matrix((width, height)), levels_of(effect.fill, 3)
    is_bilinear = effect.interpolation is InterpolationMode.BILINEAR
    if not effect.angle and effect.scale == 1 and not any(effect.shear):
        return _shift(pixels, *effect.shift, fill)
    if on_tensor:
        if is_bilinear:
            return _fade_into_fill(pixels, matrix, None if effect.fill is None else fill)
        return _sample(pixels, matrix, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, fill)
    # Pillow's nearest is quick, and its bicubic is a filter that OpenCV lacks.
    fits = max(width, height) <= _MAX_SIDE and not getattr(effect, "expand", False)
    if is_bilinear and fits and samples_finely():
        inside = _lies_inside(matrix, width, height)
        if inside is not None:
            return _cut_off_at_fill(pixels, matrix, inside, fill)
    return np.asarray(pillow.apply(effect, Image.fromarray(pixels)))


@cache
def samples_finely() -> bool:
    """Older OpenCV rounds positions to 1/32 of a pixel, which is 4 levels at a hard edge."""
    edge = np.array([[[0] * 3, [256] * 3]], np.float32)
    return bool(_sample(edge, (1, 0, 1 / 256, 0, 1, 0), cv2.INTER_LINEAR)[0, 0, 0] > 0.5)


def _canvas(like: np.ndarray, fill: tuple[int, ...]) -> np.ndarray:
    canvas = np.empty_like(like)
    canvas[0] = fill
    canvas[1:] = canvas[0]  # by rows, many times faster than by pixels
    return canvas


def _shift(pixels: np.ndarray, x: int, y: int, fill: tuple[int, ...]) -> np.ndarray:
    def kept(length: int, distance: int) -> slice:
        return slice(max(distance, 0), max(length + distance, 0))

    height, width = pixels.shape[:2]
    shifted = _canvas(pixels, fill)
    shifted[kept(height, y), kept(width, x)] = pixels[kept(height, -y), kept(width, -x)]
    return shifted


def _sample(
    values: np.ndarray,
    matrix: kinds.Matrix,
    method: int,
    border: int = cv2.BORDER_CONSTANT,
    fill: tuple[int, ...] = (0, 0, 0),
) -> np.ndarray:
    xx, xy, x0, yx, yy, y0 = matrix
    # OpenCV's pixel centres are whole numbers.
    centred = np.array([[xx, xy, x0 + (xx + xy - 1) / 2], [yx, yy, y0 + (yx + yy - 1) / 2]])
    flags = method | cv2.WARP_INVERSE_MAP
    size = values.shape[1], values.shape[0]
    return cv2.warpAffine(values, centred, size, flags=flags, borderMode=border, borderValue=fill)


def _lies_inside(matrix: kinds.Matrix, width: int, height: int) -> np.ndarray | None:
    """Which pixels come from within the source. None if Pillow's last bit decides for one."""
    x, y = np.arange(width) + 0.5, np.arange(height)[:, None] + 0.5

    def off_centre(per_x: float, per_y: float, offset: float, half: float) -> np.ndarray:
        share = per_x / half * x + ((per_y * y + offset) / half - 1)
        return np.abs(share, out=share)

    reach = off_centre(*matrix[:3], width / 2)
    np.maximum(reach, off_centre(*matrix[3:], height / 2), out=reach)
    inside = reach < 1 - _DOUBT
    return inside if np.count_nonzero(inside) == np.count_nonzero(reach < 1 + _DOUBT) else None


def _cut_off_at_fill(
    pixels: np.ndarray, matrix: kinds.Matrix, inside: np.ndarray, fill: tuple[int, ...]
) -> np.ndarray:
    """Pillow's bilinear: it truncates, and a point is either inside the source or all fill."""
    values = _sample(pixels.astype(np.float32), matrix, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE)
    return cv2.copyTo(values.astype(np.uint8), inside.view(np.uint8), _canvas(pixels, fill))


def _fade_into_fill(
    pixels: np.ndarray, matrix: kinds.Matrix, fill: tuple[int, ...] | None
) -> np.ndarray:
    """torchvision's bilinear on tensors: the edge fades to black, and then again to the fill."""
    values = _sample(pixels.astype(np.float32), matrix, cv2.INTER_LINEAR)
    if fill is not None:
        covered = _sample(np.ones(pixels.shape[:2], np.float32), matrix, cv2.INTER_LINEAR)
        canvas = _canvas(values, fill)
        values -= canvas
        values *= cv2.merge([covered] * 3)
        values += canvas
    return cv2.convertScaleAbs(values)
