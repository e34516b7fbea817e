"""Carries out an effect on a PIL image of any mode that torchvision takes."""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

from ..operations import levels_of, pillow_filter
from . import kinds, tensors


def apply(effect: kinds.Effect, image: Image.Image) -> Image.Image:
    match effect:
        case kinds.Brightness(factor):
            return ImageEnhance.Brightness(image).enhance(factor)
        case kinds.Contrast(factor):
            return ImageEnhance.Contrast(image).enhance(factor)
        case kinds.Saturation(factor):
            return ImageEnhance.Color(image).enhance(factor)
        case kinds.Sharpness(factor):
            return ImageEnhance.Sharpness(image).enhance(factor)
        case kinds.Hue():
            return _turn_hue(image, effect.steps)
        case kinds.Gray(channels):
            gray = image.convert("L")
            return gray if channels == 1 else Image.merge("RGB", [gray] * 3)
        case kinds.Posterize(bits):
            return ImageOps.posterize(image, bits)
        case kinds.Solarize(threshold):
            return ImageOps.solarize(image, int(np.ceil(threshold)))
        case kinds.Invert():
            return ImageOps.invert(image)
        case kinds.AutoContrast():
            return ImageOps.autocontrast(image)
        case kinds.Equalize():
            return ImageOps.equalize(image)
        case kinds.Warp():
            return warp(image, effect)
    return _by_way_of_a_tensor(effect, image)


def _turn_hue(image: Image.Image, steps: int) -> Image.Image:
    if image.mode in ("1", "L", "I", "F"):
        return image
    hue, *others = image.convert("HSV").split()
    turned = Image.fromarray(np.asarray(hue) + np.uint8(steps))
    return Image.merge("HSV", [turned, *others]).convert(image.mode)


def warp(image: Any, effect: kinds.Warp) -> Any:
    """Applies a warp to a PIL image, or to a DeferredImage, which has the same methods."""
    kind = float if image.mode == "F" else int
    levels = levels_of(effect.fill, Image.getmodebands(image.mode), kind)
    fill, how = levels if len(levels) > 1 else levels[0], pillow_filter(effect.interpolation)
    if isinstance(effect, kinds.Rotate):
        center = (effect.center[0], effect.center[1]) if effect.center else None
        return Image.Image.rotate(image, -effect.angle, how, effect.expand, center, fillcolor=fill)
    matrix = effect.matrix(image.size)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, how, fillcolor=fill)


def _by_way_of_a_tensor(effect: kinds.Effect, image: Image.Image) -> Image.Image:
    planes = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    values = tensors.apply(effect, planes).permute(1, 2, 0).numpy()
    return Image.frombytes(image.mode, image.size, values.tobytes())
