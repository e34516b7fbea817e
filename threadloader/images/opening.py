"""Opens a path, bytes or an array for `fuse` and for a reduced decode."""

import os
from typing import Any

import numpy as np
from PIL import Image

from . import decoding, kernel
from .image import DeferredImage
from .local import BY_KERNEL, PIXEL_BYTES, local


def open_image(source: Any, settings: decoding.Options, name: str | None = None) -> Any:
    """A path, bytes or an array as a deferred or a PIL image. Anything else passes through."""
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        name = name or path
        source = (local.cache and local.cache.read(path)) or decoding.read(path, name)
    if isinstance(source, bytes | bytearray | memoryview):
        return _open_file(bytes(source), settings, name or f"an image of {len(source)} bytes")
    if settings.exif_orientation and isinstance(source, Image.Image):
        return decoding.upright(source)
    if not isinstance(source, np.ndarray):
        return source
    channels = source.shape[2:]
    if source.dtype != np.uint8 or source.ndim < 2 or channels not in ((), (1,), (3,), (4,)):
        raise TypeError(
            "an image array must be uint8 of shape (H, W) or (H, W, C) with 1, 3 or 4 channels, "
            f"got {source.dtype} of shape {source.shape}"
        )
    if channels == (3,) and not kernel.MISSING:
        return DeferredImage.of_pixels(source)
    return Image.fromarray(source[..., 0] if channels == (1,) else source)


def _open_file(data: bytes, settings: decoding.Options, name: str) -> Any:
    if kernel.MISSING or not (size := kernel.jpeg_size(data)):
        return decoding.decode(data, name, settings.exif_orientation)
    local.report[BY_KERNEL] += 1
    local.report[PIXEL_BYTES] += 3 * size[0] * size[1]
    opened = local.cache and local.cache.handle(data, size, settings.reduced_decode)
    options = kernel.Options(name, settings.reduced_decode, opened=opened)
    image = DeferredImage(data, size, "RGB", options, info=data)
    if not settings.exif_orientation:
        return image
    turn, image.info = decoding.jpeg_turn(data, name)
    return image if turn is None else image.transpose(turn)
