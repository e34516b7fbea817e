"""Carries out an effect on a deferred RGB image, which stands for a PIL image or a uint8 tensor."""

import math

import numpy as np
import torch

from ..transforms.effects import kinds, pillow
from ..transforms.operations import InterpolationMode
from .image import DeferredImage
from .program import Opcode, encode

_ENHANCERS = {
    kinds.Brightness: Opcode.BRIGHTNESS,
    kinds.Contrast: Opcode.CONTRAST,
    kinds.Saturation: Opcode.SATURATION,
    kinds.Sharpness: Opcode.SHARPNESS,
}
# torchvision rounds these otherwise on a tensor than Pillow does.
_OTHER_ON_TENSORS = (kinds.Contrast, kinds.Saturation, kinds.Hue, kinds.Gray, kinds.Warp)
# torchvision builds these results afresh, without the metadata that a later step might read.
_FORGETFUL = (kinds.Brightness, kinds.Contrast, kinds.Hue, kinds.Gray, kinds.Blur, kinds.Erase)


def apply(effect: kinds.Effect, image: DeferredImage, on_tensor: bool) -> DeferredImage:
    result = _apply(effect, image, on_tensor)
    if isinstance(effect, _FORGETFUL) and result.mode == "RGB":
        result.info = None
    return result


def needs_pixels(effect: kinds.Effect, on_tensor: bool) -> bool:
    """Whether the kernel lacks it, so that OpenCV carries it out, within a tolerance."""
    if isinstance(effect, kinds.Warp) and effect.is_shift():
        return False
    return type(effect) is kinds.Blur or on_tensor and isinstance(effect, _OTHER_ON_TENSORS)


def _apply(effect: kinds.Effect, image: DeferredImage, on_tensor: bool) -> DeferredImage:
    if on_tensor and isinstance(effect, kinds.Warp) and effect.is_shift():
        shift = kinds.Warp(InterpolationMode.NEAREST, effect.fill, shift=effect.shift)
        return pillow.warp(image, shift)
    if needs_pixels(effect, on_tensor):
        from . import opencv  # which free-threaded Python lacks

        return image.with_pixels(opencv.apply(effect, image.to_array()))
    if code := _ENHANCERS.get(type(effect)):
        return image.enhance(code, effect.factor)  # type: ignore[attr-defined]
    match effect:
        case kinds.Warp():
            return pillow.warp(image, effect)
        case kinds.Hue():
            return image.turn_hue(effect.steps)
        case kinds.Gray(channels):
            return image.convert("L") if channels == 1 else image.convert("L").convert("RGB")
        case kinds.Posterize():
            return image.then(encode(Opcode.POSTERIZE, effect.mask))
        case kinds.Solarize(threshold):
            least = math.ceil(np.float32(threshold) if on_tensor else threshold)
            return image.then(encode(Opcode.SOLARIZE, min(max(least, 0), 256)))
        case kinds.Invert():
            return image.then(encode(Opcode.SOLARIZE, 0))
        case kinds.AutoContrast():
            return image.autocontrast()
        case kinds.Equalize():
            return image.equalize()
        case kinds.Erase(rows, columns, values):
            pixels = image.to_array()
            pixels[rows, columns] = values.to(torch.uint8).permute(1, 2, 0).numpy()
            return image.with_pixels(pixels)
    raise TypeError(f"unknown effect {effect!r}")
