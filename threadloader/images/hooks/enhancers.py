"""Shortcuts for ImageEnhance.

An enhancer blends an image with a `degenerate` one that it makes at its start. The kernel needs no
such image, so it is only made if someone asks for it.
"""

from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ...patching import Loss, When, patch
from ..image import DeferredImage
from ..local import deferring
from ..pending import MODES, derive, has_transparency, info_of, pixels_of
from ..probes import ENHANCERS, is_exact
from ..program import Opcode
from .diverting import NONE, add_shortcut

_BLACK = np.zeros((), np.uint8)


def _start(code: Opcode, enhancer: Any, image: Any = None, **others: Any) -> Any:
    if others or ENHANCERS.get(type(enhancer)) is not code or not isinstance(image, Image.Image):
        return None
    if image.mode not in MODES or has_transparency(image) or not is_exact(code.name.lower()):
        return None
    if code is Opcode.BRIGHTNESS:  # which does not load the image yet
        pixels = DeferredImage(_BLACK, image.size, image.mode)
    elif (code, image.mode) == (Opcode.SATURATION, "L") or not (found := pixels_of(image)):
        return None
    else:
        pixels = found.copy()
    info = info_of(image) if code in (Opcode.SATURATION, Opcode.SHARPNESS) else None
    pixels.info = info.copy() if isinstance(info, dict) else info
    enhancer.image, enhancer._start = image, pixels
    return NONE


def _enhance(enhancer: Any, factor: Any = None, **others: Any) -> Image.Image | None:
    start = None if "degenerate" in vars(enhancer) else vars(enhancer).get("_start")
    if others or not start or type(factor) not in (int, float, np.float64) or factor != factor:
        return None
    pixels = pixels_of(enhancer.image) if isinstance(enhancer.image, Image.Image) else None
    if not pixels or (pixels.mode, pixels.size) != (start.mode, start.size):
        return None
    if start.source is not _BLACK and not start.is_copy_of(pixels):  # it has been edited since
        return None
    return derive(start.info, pixels.enhance(ENHANCERS[type(enhancer)], factor))


class _DegenerateOnDemand:
    def __get__(self, enhancer: Any, owner: type) -> Any:
        if enhancer is None:
            return self
        if not (start := vars(enhancer).get("_start")):
            raise AttributeError("degenerate")
        with deferring(False):
            image = Image.new(start.mode, start.size) if start.source is _BLACK else start.to_pil()
            enhancer.degenerate = owner(image).degenerate
        return enhancer.degenerate


@patch(
    "PIL.ImageEnhance",
    When.IMAGES,
    ["Brightness", "Color", "Contrast", "Sharpness"],
    needs=["_Enhance.enhance:degenerate"],
    loss=Loss.SPEED,
)
def _defer_enhancing(module: Any) -> None:
    """Enhancing is deferred. The kernel needs no `degenerate` image, so that is made on demand."""
    module._Enhance.degenerate = _DegenerateOnDemand()
    add_shortcut(module._Enhance.enhance, _enhance)
    for kind, code in ENHANCERS.items():
        add_shortcut(kind.__init__, partial(_start, code))
