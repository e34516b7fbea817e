"""A stage for timm's variant of RandomResizedCrop, which draws from Python's generator."""

import math
from typing import Any

import numpy as np

from ..transforms.operations import Size, pillow_filter
from .draws import KernelDraws
from .image import DeferredImage
from .plan import Stage
from .program import Opcode, encode
from .recognise import NotNative


def crop_stage(step: Any) -> tuple[Stage, Size]:
    try:
        (height, width), scale, ratio = step.size, (*step.scale,), (*step.ratio,)
        has_choice = isinstance(step.interpolation, tuple | list)
        filters = [*map(pillow_filter, step.interpolation if has_choice else [step.interpolation])]
        logarithms = math.log(ratio[0]), math.log(ratio[1])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise NotNative(str(error)) from None
    if not all(type(side) is int and 0 < side < 1 << 16 for side in (width, height)):
        raise NotNative("its size is not in ints")

    def crop(image: DeferredImage, draws: KernelDraws) -> DeferredImage:
        random = draws.python()
        left, top, across, down = _box(random, *image.size, scale, logarithms, ratio)
        how = random.choice(filters) if has_choice else filters[0]
        if not (across and down):  # of a tiny image
            empty = image.to_pil().crop((left, top, left + across, top + down))
            return image.with_pixels(np.asarray(empty.resize((width, height), how)))
        image = image.then(encode(Opcode.CROP, left, top, across, down), (across, down))
        return image if image.size == (width, height) else image.resize((width, height), how)

    return crop, (width, height)


def _box(
    random: Any, width: int, height: int, scale: Any, logarithms: Any, ratio: Any
) -> tuple[int, int, int, int]:
    for _ in range(10):
        area = random.uniform(*scale) * (width * height)
        aspect = math.exp(random.uniform(*logarithms))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if across <= width and down <= height:
            top = random.randint(0, height - down)
            return random.randint(0, width - across), top, across, down
    across, down = width, height
    if width / height < min(ratio):
        down = round(width / min(ratio))
    elif width / height > max(ratio):
        across = round(height * max(ratio))
    return (width - across) // 2, (height - down) // 2, across, down
