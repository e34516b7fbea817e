"""The effects that torchvision works out in floats, on uint8 pixels of shape (H, W, 3).

They are its GaussianBlur, and its changes of colour and warps of a tensor. Each is within a level
of torchvision's result, so only `fuse` and the routes that make whole batches use them.
"""

from collections.abc import Callable
from functools import cache

import cv2
import numpy as np

from ..transforms.effects import kinds, tensors
from ..transforms.operations import InterpolationMode, levels_of

_LEVELS = np.arange(256, dtype=np.float32)
_GAPS = np.arange(1.0, 256)
_ROUNDING_ERROR = 1.5e-4  # more than float32 loses in a blend by a factor of up to 2
_LUMA = np.array([[*tensors.LUMA_WEIGHTS, 0]], np.float32)
_SIGMAS_THAT_SHOW = 5.5  # a tap further out moves a pixel by less than 0.0001 levels
_BAND_PIXELS = 1 << 16  # OpenCV keeps work of this size on the calling thread


def apply(effect: kinds.Effect, pixels: np.ndarray) -> np.ndarray:
    match effect:
        case kinds.Contrast(factor):
            mean = np.float32(cv2.sumElems(_luma(pixels))[0] / (pixels.size // 3))
            table = _truncated((_LEVELS - mean) * np.float32(factor) + mean)
            return _in_bands(cv2.LUT, pixels, table)
        case kinds.Saturation(factor):
            return _blend(pixels, cv2.merge([_luma(pixels)] * 3), factor)
        case kinds.Hue(turns):
            return _in_bands(_turn_hue, pixels, turns)
        case kinds.Gray():
            return cv2.merge([_luma(pixels)] * 3)
        case kinds.Blur():
            return _blur(pixels, effect)
        case kinds.Warp():
            return _warp(pixels, effect)
    raise TypeError(f"unknown effect {effect!r}")


def _in_bands(change: Callable[..., np.ndarray], pixels: np.ndarray, setting: object) -> np.ndarray:
    """Applies an operation to bands of rows that are too small for OpenCV to parallelise.

    Its own threads only cost CPU time beside busy workers.
    """
    rows = max(_BAND_PIXELS // pixels.shape[1], 1)
    bands = [change(pixels[top : top + rows], setting) for top in range(0, len(pixels), rows)]
    return bands[0] if len(bands) == 1 else np.concatenate(bands)


def _truncated(values: np.ndarray) -> np.ndarray:
    return values.clip(0, 255, out=values).astype(np.uint8)


def _blend(pixels: np.ndarray, base: np.ndarray, factor: float) -> np.ndarray:
    """base + factor * (pixels - base) in float32, truncated."""
    factor = float(np.float32(factor))
    products = _GAPS * factor
    if factor <= 2 and np.abs(products - products.round()).min() > 2 * _ROUNDING_ERROR:
        # No result is so nearly whole that another order of operations could cost a level.
        return cv2.addWeighted(pixels, factor, base, 1 - factor, _ROUNDING_ERROR - 0.5)
    values: np.ndarray = cv2.subtract(pixels, base, dtype=cv2.CV_32F)
    values *= np.float32(factor)
    values += base
    return _truncated(values)


def _luma(pixels: np.ndarray) -> np.ndarray:
    return cv2.transform(pixels.astype(np.float32), _LUMA).astype(np.uint8)


def _turn_hue(pixels: np.ndarray, turns: float) -> np.ndarray:
    hsv: np.ndarray = cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] += turns % 1 * 360
    turned: np.ndarray = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    turned *= np.float32(255.999 / 255)  # how torchvision scales floats back to levels
    return _truncated(turned)


def _blur(pixels: np.ndarray, blur: kinds.Blur) -> np.ndarray:
    tensors.require_room_to_blur(blur.size, (pixels.shape[1], pixels.shape[0]))
    most_taps = 2 * int(_SIGMAS_THAT_SHOW * blur.sigma) + 1
    across, down = (
        cv2.getGaussianKernel(min(taps, most_taps), blur.sigma, cv2.CV_32F) for taps in blur.size
    )
    # In floats, since GaussianBlur has only 8 bits for each weight.
    return cv2.convertScaleAbs(cv2.sepFilter2D(pixels, cv2.CV_32F, across, down))


def _warp(pixels: np.ndarray, warp: kinds.Warp) -> np.ndarray:
    matrix, fill = warp.matrix((pixels.shape[1], pixels.shape[0])), levels_of(warp.fill, 3)
    if warp.interpolation is not InterpolationMode.BILINEAR:
        return _sample(pixels, matrix, cv2.INTER_NEAREST, fill)
    # As in torchvision, the edge fades to black, and then again to the fill.
    values = _sample(pixels.astype(np.float32), matrix, cv2.INTER_LINEAR)
    if warp.fill is not None:
        covered = _sample(np.ones(pixels.shape[:2], np.float32), matrix, cv2.INTER_LINEAR)
        fill_row = np.tile(np.array(fill, np.float32), (pixels.shape[1], 1))  # faster than a pixel
        values -= fill_row
        values *= cv2.merge([covered] * 3)
        values += fill_row
    return cv2.convertScaleAbs(values)


@cache
def samples_finely() -> bool:
    """Whether the installed OpenCV warps with exact positions.

    Older OpenCV rounds positions to 1/32 of a pixel, which is 4 levels at a hard edge.
    """
    edge = np.array([[[0] * 3, [256] * 3]], np.float32)
    return bool(_sample(edge, (1, 0, 1 / 256, 0, 1, 0), cv2.INTER_LINEAR)[0, 0, 0] > 0.5)


def _sample(
    values: np.ndarray, matrix: kinds.Matrix, method: int, fill: tuple[int, ...] = (0, 0, 0)
) -> np.ndarray:
    xx, xy, x0, yx, yy, y0 = matrix
    # OpenCV's pixel centres are whole numbers.
    centred = np.array([[xx, xy, x0 + (xx + xy - 1) / 2], [yx, yy, y0 + (yx + yy - 1) / 2]])
    size = values.shape[1], values.shape[0]
    flags = method | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(values, centred, size, flags=flags, borderValue=fill)
