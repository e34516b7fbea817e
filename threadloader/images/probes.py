"""Finds out, once for each operation, whether the kernel gives the installed Pillow's very pixels.

Pillow-SIMD rounds several of them otherwise, as may a build for another processor or against
another JPEG library. Such an operation is left to Pillow.
"""

import io
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from ..transforms.effects import kinds, pillow
from . import kernel, png
from .image import DeferredImage
from .local import deferring, reporting
from .pending import CORE
from .program import COARSE_WEIGHTS, Opcode, encode

ENHANCERS = {
    ImageEnhance.Brightness: Opcode.BRIGHTNESS,
    ImageEnhance.Color: Opcode.SATURATION,
    ImageEnhance.Contrast: Opcode.CONTRAST,
    ImageEnhance.Sharpness: Opcode.SHARPNESS,
}

# Round numbers, whose products fall on or beside whole levels, where a last bit shows.
_FACTORS = (0.1, 0.3, 0.7, 1.1, 1.9)
_MATRICES = ((1, 0.3, 0, 0.1, 1, 0), (0.8, -0.6, 20, 0.6, 0.8, -9), (0.7, 0, 3.3, 0, 1.1, -2))
# Vector code often treats the end of a row otherwise, so one image has nothing else.
_SIZES = ((67, 53), (3, 2000), (1, 9))

Pairs = Iterator[tuple[Image.Image, DeferredImage]]


def noise(mode: str, width: int, height: int) -> Image.Image:
    levels = np.random.default_rng(0).integers(9, 250, (height, width, 3), dtype=np.uint8)
    image = Image.fromarray(levels).convert(mode)
    image.info["dpi"] = 72, 72
    return image


def _decode(image: Image.Image, _: DeferredImage) -> Pairs:
    for subsampling in range(3):
        image.save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        data = file.getvalue()
        yield JpegImageFile(io.BytesIO(data)), DeferredImage(data, image.size, image.mode)


def _progressive(image: Image.Image, _: DeferredImage) -> Pairs:
    for subsampling in range(3):
        image.save(file := io.BytesIO(), "JPEG", subsampling=subsampling, progressive=True)
        pixels: Any = kernel.decode_progressive(file.getvalue(), image.size, image.mode)
        yield JpegImageFile(io.BytesIO(file.getvalue())), DeferredImage.of_pixels(pixels)


def _png(image: Image.Image, _: DeferredImage) -> Pairs:
    image.save(file := io.BytesIO(), "PNG")
    theirs = Image.open(file)
    inflated: Any = png.inflate(theirs, file.getvalue(), theirs.tile[0][2])
    yield theirs, inflated[0]


def _on_a_tensor(mode: str) -> Callable[..., Pairs]:
    """v2's resize, which is in integers on some processors."""

    def probe(image: Image.Image, pixels: DeferredImage) -> Pairs:
        from torchvision.transforms import InterpolationMode, v2

        how, tensor = Image.Resampling[mode.upper()], v2.functional.to_image(image)
        for size in [(29, 71), (65, 9)]:
            theirs = v2.functional.resize(tensor, size[::-1], InterpolationMode(mode))
            ours = pixels.then(encode(Opcode.RESIZE, *size, how, COARSE_WEIGHTS), size)
            yield Image.fromarray(theirs.permute(1, 2, 0).numpy()), ours

    return probe


def _pending(image: Image.Image, pixels: DeferredImage) -> Pairs:
    assert vars(image._new(pixels))[CORE] is pixels  # type: ignore[arg-type]
    yield pixels.to_pil(), pixels
    yield image, pixels


def _both(call: Callable[[Any, Any], Any], *settings: Any) -> Callable[..., Pairs]:
    return lambda image, pixels: ((call(image, each), call(pixels, each)) for each in settings)


def _enhanced(kind: Any) -> Callable[..., Pairs]:
    return lambda image, pixels: (
        (kind(image).enhance(factor), pixels.enhance(ENHANCERS[kind], factor))
        for factor in _FACTORS
    )


_PROBES: dict[str, Callable[..., Any]] = {
    "pending": _pending,
    "decode": _decode,
    "grey": _both(lambda image, mode: image.convert(mode), "L"),
    "resize": _both(
        lambda image, how: image.resize(*how),
        *((size, each) for size in [(29, 71), (65, 9)] for each in Image.Resampling if each < 8),
    ),
    "warp": _both(
        lambda image, how: image.transform(image.size, 0, *how, fillcolor=(1, 2, 3)),
        *((matrix, each) for matrix in _MATRICES for each in (0, 2, 3)),
    ),
    "point": lambda image, pixels: [
        (ImageOps.invert(image), pixels.point(bytes(range(256))[::-1] * 3))
    ],
    "blur": lambda image, pixels: (
        (image.filter(kind(radius)), pixels.blur(radius, kind is ImageFilter.GaussianBlur))
        for kind in (ImageFilter.GaussianBlur, ImageFilter.BoxBlur)
        for radius in (0.1, 0.7, 1.9, 5)
    ),
    "hue": lambda image, pixels: [(pillow.apply(kinds.Hue(0.1), image), pixels.turn_hue(25))],
    "autocontrast": lambda image, pixels: [(ImageOps.autocontrast(image), pixels.autocontrast())],
    "equalize": lambda image, pixels: [(ImageOps.equalize(image), pixels.equalize())],
    **{code.name.lower(): _enhanced(kind) for kind, code in ENHANCERS.items()},
}
OPERATIONS = tuple(_PROBES)  # which any augmentation of a PIL image may need
_PROBES |= {"png": _png, "progressive": _progressive}
_PROBES |= {f"{x} on a tensor": _on_a_tensor(x) for x in ("bilinear", "bicubic")}


@cache
def is_exact(operation: str) -> bool:
    probe = _PROBES[operation]
    if operation == "contrast" and not is_exact("grey"):  # which its mean hides, most of the time
        return False
    try:
        with deferring(False), reporting():  # its images are not the dataset's
            return all(
                theirs.tobytes() == ours.to_array().tobytes()
                for image in (noise("RGB", *size) for size in _SIZES)
                for theirs, ours in probe(image, DeferredImage.copy_of(image))
            )
    except Exception:  # a Pillow whose insides have changed
        return False
