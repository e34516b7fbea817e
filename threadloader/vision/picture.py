"""An RGB image between two native stages. It stands for a PIL image but is cheaper to hold."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from . import decoding, kernel
from .operations import Instruction, Opcode, Size

_MIRROR, _FLIP, _TRANSPOSE = (Opcode.FLIP, False, 1), (Opcode.FLIP, True, 1), (Opcode.TRANSPOSE,)
# By EXIF orientation.
_TURNS: dict[int, tuple[Instruction, ...]] = {
    1: (),
    2: (_MIRROR,),
    3: (_MIRROR, _FLIP),
    4: (_FLIP,),
    5: (_TRANSPOSE,),
    6: (_FLIP, _TRANSPOSE),
    7: (_MIRROR, _FLIP, _TRANSPOSE),
    8: (_TRANSPOSE, _FLIP),
}


@dataclass
class Picture:
    source: bytes | np.ndarray  # a JPEG that the kernel can decode, or uint8 pixels (H, W, 3)
    size: Size  # after the prefix
    name: str = "the image"
    info: bytes | dict[Any, Any] = field(default_factory=dict)  # PIL's, or the file that has it
    options: decoding.Options = decoding.Options()
    prefix: tuple[Instruction, ...] = ()  # turns the source upright; a program must start with it

    def with_pixels(self, pixels: np.ndarray) -> "Picture":
        return Picture(pixels, (pixels.shape[1], pixels.shape[0]), self.name, self.info)

    def to_pil(self) -> Image.Image:
        if isinstance(self.source, bytes):
            return decoding.decode(self.source, self.name, self.options.exif_orientation)
        image = Image.fromarray(self.source)
        # A later step may read it, as ImageOps.exif_transpose does.
        image.info = decoding.metadata(self.info) if isinstance(self.info, bytes) else {**self.info}
        return image


def as_picture(value: Any) -> Picture | None:
    """None for anything but an RGB image."""
    if isinstance(value, Image.Image) and value.mode == "RGB":
        return Picture(np.asarray(value), value.size, info=value.info)
    return value if isinstance(value, Picture) else None


def as_written(value: Any) -> Any:
    """What the user's own code expects to get."""
    return value.to_pil() if isinstance(value, Picture) else value


def open_source(source: Any, options: decoding.Options, name: str | None = None) -> Any:
    """A path, bytes or an array as a Picture or a PIL image. Anything else passes through."""
    if isinstance(source, str | os.PathLike):
        name = name or os.fsdecode(source)
        source = decoding.read(source, name)
    if isinstance(source, bytes | bytearray | memoryview):
        data, name = bytes(source), name or f"an image of {len(source)} bytes"
        if not kernel.MISSING and (size := kernel.jpeg_size(data)):
            return _undecoded_jpeg(data, size, name, options)
        return decoding.decode(data, name, options.exif_orientation)
    if options.exif_orientation and isinstance(source, Image.Image):
        return decoding.upright(source)
    if not isinstance(source, np.ndarray):
        return source
    channels = source.shape[2:]
    if source.dtype != np.uint8 or source.ndim < 2 or channels not in ((), (1,), (3,), (4,)):
        raise TypeError(
            "an image array must be uint8 of shape (H, W) or (H, W, C) with 1, 3 or 4 channels, "
            f"got {source.dtype} of shape {source.shape}"
        )
    if channels == (3,):
        return Picture(source, (source.shape[1], source.shape[0]), name or "the image")
    return Image.fromarray(source[..., 0] if channels == (1,) else source)


def _undecoded_jpeg(data: bytes, size: Size, name: str, options: decoding.Options) -> Picture:
    if not options.exif_orientation:
        return Picture(data, size, name, data, options)
    orientation, info = decoding.jpeg_orientation(data, name)
    prefix = _TURNS[orientation]
    return Picture(data, size[::-1] if _TRANSPOSE in prefix else size, name, info, options, prefix)
