"""Carries out an effect on contiguous uint8 pixels of shape (H, W, 3), mostly through OpenCV.

The pixels stand for a PIL image or for a tensor, which torchvision rounds differently. They may be
the user's own array, so nothing here writes to them.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np
import torch
from PIL import Image

from ..kernel import Recolouring, recolour
from . import kinds, pixel_warps, tensors

_LEVELS = np.arange(256, dtype=np.uint8)
_GAPS = np.arange(1.0, 256)
_ROUNDING_ERROR = 1.5e-4  # more than float32 loses in a blend by a factor of up to 2
_TENSOR_LUMA = np.array([[*tensors.LUMA_WEIGHTS, 0]], np.float32)
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_SIGMAS_THAT_SHOW = 5.5  # a tap further out moves a pixel by less than 0.0001 levels
_BAND_PIXELS = 1 << 16  # OpenCV keeps work of this size on the calling thread


def apply(effect: kinds.Effect, pixels: np.ndarray, on_tensor: bool) -> np.ndarray:
    """The result has shape (H, W) for Gray(1)."""
    match effect:
        case kinds.Brightness(factor):
            return _blend(pixels, 0, factor)
        case kinds.Contrast(factor) if not on_tensor:
            return recolour(pixels, Recolouring.CONTRAST, factor)
        case kinds.Saturation(factor) if not on_tensor:
            return recolour(pixels, Recolouring.SATURATION, factor)
        case kinds.Contrast(factor):
            mean = cv2.sumElems(_luma(pixels, on_tensor))[0] / (pixels.size // 3)
            return _blend_level(pixels, mean, factor)
        case kinds.Saturation(factor):
            return _blend(pixels, cv2.merge([_luma(pixels, on_tensor)] * 3), factor)
        case kinds.Sharpness(factor):
            return _blend(pixels, _smooth(pixels), factor)
        case kinds.Hue(turns) if on_tensor:
            return _in_bands(_turn_hue_in_floats, pixels, turns)
        case kinds.Hue():
            return recolour(pixels, Recolouring.HUE, effect.steps)
        case kinds.Gray(channels):
            gray = _luma(pixels, on_tensor)
            return gray if channels == 1 else cv2.merge([gray] * 3)
        case kinds.Posterize():
            return pixels & np.uint8(effect.mask)
        case kinds.Solarize(threshold):
            least = math.ceil(np.float32(threshold) if on_tensor else threshold)
            return pixels ^ -(pixels >= least).view(np.uint8)
        case kinds.Invert():
            return ~pixels
        case kinds.AutoContrast():
            return _stretch(pixels)
        case kinds.Equalize():
            return cv2.merge([_equalize(plane) for plane in cv2.split(pixels)])
        case kinds.Blur():
            return _blur(pixels, effect)
        case kinds.Erase(rows, columns, values):
            erased = pixels.copy()
            erased[rows, columns] = values.to(torch.uint8).permute(1, 2, 0).numpy()
            return erased
        case kinds.Warp():
            return pixel_warps.warp(pixels, effect, on_tensor)
    raise TypeError(f"unknown effect {effect!r}")


def _in_bands(change: Callable[..., np.ndarray], pixels: np.ndarray, setting: object) -> np.ndarray:
    """Keeps OpenCV from waking its own threads, which only cost CPU time beside busy workers."""
    rows = max(_BAND_PIXELS // pixels.shape[1], 1)
    bands = [change(pixels[top : top + rows], setting) for top in range(0, len(pixels), rows)]
    return bands[0] if len(bands) == 1 else np.concatenate(bands)


def _look_up(pixels: np.ndarray, table: np.ndarray) -> np.ndarray:
    return _in_bands(cv2.LUT, pixels, table)


def _truncated(values: np.ndarray) -> np.ndarray:
    return values.clip(0, 255, out=values).astype(np.uint8)


def _blend(pixels: np.ndarray, base: np.ndarray | int, factor: float) -> np.ndarray:
    """base + factor * (pixels - base) in float32, truncated, as Pillow has it."""
    factor = float(np.float32(factor))
    products = _GAPS * factor
    if factor <= 2 and np.abs(products - products.round()).min() > 2 * _ROUNDING_ERROR:
        # No result is so nearly whole that another order of operations could cost a level.
        down = _ROUNDING_ERROR - 0.5
        if isinstance(base, int):
            return cv2.addWeighted(pixels, factor, pixels, 0, (1 - factor) * base + down)
        return cv2.addWeighted(pixels, factor, base, 1 - factor, down)
    if isinstance(base, int):
        return _blend_level(pixels, base, factor)
    values: np.ndarray = cv2.subtract(pixels, base, dtype=cv2.CV_32F)
    values *= np.float32(factor)
    values += base
    return _truncated(values)


def _blend_level(pixels: np.ndarray, level: float, factor: float) -> np.ndarray:
    base = np.float32(level)
    return _look_up(
        pixels, _truncated((_LEVELS.astype(np.float32) - base) * np.float32(factor) + base)
    )


def _luma(pixels: np.ndarray, on_tensor: bool) -> np.ndarray:
    if on_tensor:
        return cv2.transform(pixels.astype(np.float32), _TENSOR_LUMA).astype(np.uint8)
    # Pillow, Pillow-SIMD and OpenCV each round otherwise. Pillow reads four channels in place.
    padded, size = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA), (pixels.shape[1], pixels.shape[0])
    return np.asarray(Image.frombuffer("RGBX", size, padded, "raw", "RGBX", 0, 1).convert("L"))


def _smooth(pixels: np.ndarray) -> np.ndarray:
    smooth = cv2.filter2D(pixels, -1, _SMOOTHING)
    smooth[[0, -1]] = pixels[[0, -1]]
    smooth[:, [0, -1]] = pixels[:, [0, -1]]
    return smooth


def _turn_hue_in_floats(pixels: np.ndarray, turns: float) -> np.ndarray:
    hsv: np.ndarray = cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] += turns % 1 * 360
    turned: np.ndarray = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    turned *= np.float32(255.999 / 255)  # how torchvision scales floats back to levels
    return _truncated(turned)


def _stretch(pixels: np.ndarray) -> np.ndarray:
    planes = []
    for plane in cv2.split(pixels):
        low, high = int(plane.min()), int(plane.max())
        if high > low:
            gain = 255 / (high - low)
            plane = _look_up(plane, _truncated(_LEVELS * gain - low * gain))
        planes.append(plane)
    return cv2.merge(planes)


def _equalize(plane: np.ndarray) -> np.ndarray:
    counts = np.zeros(256, np.int64)
    rows = max((1 << 24) // plane.shape[1], 1)  # calcHist reports its counts as float32
    for top in range(0, len(plane), rows):
        band = plane[top : top + rows]
        counts += cv2.calcHist([band], [0], None, [256], [0, 256]).ravel().astype(np.int64)
    step = (plane.size - counts[counts > 0][-1]) // 255
    if not step:
        return plane
    return _look_up(plane, _truncated((counts.cumsum() - counts + step // 2) // step))


def _blur(pixels: np.ndarray, blur: kinds.Blur) -> np.ndarray:
    tensors.require_room_to_blur(blur.size, (pixels.shape[1], pixels.shape[0]))
    most_taps = 2 * int(_SIGMAS_THAT_SHOW * blur.sigma) + 1
    across, down = (
        cv2.getGaussianKernel(min(taps, most_taps), blur.sigma, cv2.CV_32F) for taps in blur.size
    )
    # In floats, since GaussianBlur has only 8 bits for each weight.
    return cv2.convertScaleAbs(cv2.sepFilter2D(pixels, cv2.CV_32F, across, down))
