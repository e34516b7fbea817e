"""Inflates a PNG with libdeflate, and leaves its rows for the kernel to unfilter on demand."""

from typing import Any

import deflate
from PIL import Image

from . import kernel
from .image import DeferredImage

_CHANNELS = {"L": 1, "P": 1, "RGB": 3, "RGBA": 4}
_CHUNK_HEAD, _LAST_FILTER = 8, 4
_MOST_SIDE = 1 << 24


def is_plain(file: Any) -> bool:
    """Whether a file that Pillow has opened is one picture of 8-bit rows that come in order."""
    mode, (decoder, extents, _, raw_mode) = file.mode, file.tile[0]
    is_whole = (len(file.tile), decoder, tuple(extents)) == (1, "zip", (0, 0, *file.size))
    is_still = file.png is not None and file.png.im_n_frames is None
    is_usual = mode in _CHANNELS and raw_mode == mode and not file.info.get("interlace")
    has_colours = (file.palette is not None) == (mode == "P")
    return is_whole and is_still and is_usual and has_colours and max(file.size) < _MOST_SIDE


def inflate(file: Image.Image, data: bytes, start: int) -> tuple[DeferredImage, int] | None:
    """The pixels whose first chunk's contents begin at `start`, and where the last one's end.

    None unless they are whole and sound, so that Pillow would give the same without an error.
    """
    (width, height), channels = file.size, _CHANNELS[file.mode]
    stream, end = kernel.join_png_chunks(data, start - _CHUNK_HEAD)
    stride = 1 + width * channels
    try:
        rows = deflate.zlib_decompress(stream, stride * height)
    except deflate.DeflateError:
        return None
    if len(rows) != stride * height or max(rows[::stride]) > _LAST_FILTER:
        return None
    return DeferredImage(kernel.Scanlines(rows, width, channels), file.size, file.mode), end
