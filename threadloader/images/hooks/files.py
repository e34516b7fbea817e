"""Shortcuts for opening and loading, which leave a JPEG or a PNG undecoded."""

import builtins
import io
import os
from pathlib import Path
from time import perf_counter
from typing import Any

from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from ...patching import Loss, When, patch
from .. import kernel, pending, probes
from ..image import DeferredImage
from ..local import DECODE_SECONDS, DECODED, PIXEL_BYTES, deferring, local
from ..pending import access_of
from . import png
from .diverting import NONE, add_shortcut

# The modes whose raw form holds all of their pixels, with the bytes that one takes.
DEPTHS = {"1": 1, "L": 1, "P": 1, "LA": 2, "I;16": 2, "I;16B": 2, "RGB": 3}
DEPTHS |= dict.fromkeys(("RGBA", "CMYK", "I", "F"), 4)
# Opening reads all of a file, which is wasted if only its size is wanted. Beyond this size,
# Pillow's parser is a small part of the work.
_MOST_BYTES_AT_ONCE = 1 << 20
_PILLOWS_OPEN, _JPEG_START = Image.open, b"\xff\xd8"
_JPEG_ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif")
# Before 11.1, Pillow resolves a Path for the image's `filename`.
_PATHS = (
    (str, type(Path())) if tuple(map(int, Image.__version__.split(".")[:2])) >= (11, 1) else (str,)
)


def open_at_once(fp: Any) -> Image.Image | None:
    """`Image.open` of a plain JPEG, in one call of the kernel. None for any other file."""
    kind, cache = type(fp), local.cache
    source: Any
    if kind in _PATHS:
        source, stream = str(fp), None
        if builtins.open is not io.open or not source.lower().endswith(_JPEG_ENDINGS):
            return None
        filename = source
        if cache:
            source = cache.read(filename) or filename
    elif kind is io.BytesIO and not fp.closed and (source := fp.getvalue())[:2] == _JPEG_START:
        filename, stream = "", fp
    elif kind is io.BufferedReader and _is_open_jpeg(fp):
        # Each of Python's own calls to the system would hand the GIL over.
        source, filename, stream = kernel.source_of(fp.fileno()), "", fp
    else:
        return None
    (opened,) = kernel.open_jpegs((source,), _MOST_BYTES_AT_ONCE)
    if opened is None or not probes.is_exact("decode"):
        return None
    data, mode, size, header_bytes, has_tags = opened
    if mode is None or size[0] * size[1] > (Image.MAX_IMAGE_PIXELS or 1 << 32):
        return None
    if kind is io.BytesIO:
        fp.seek(header_bytes)
    pixels = _cached(data, size, mode, filename or fp) if cache else DeferredImage(data, size, mode)
    return pending.open_jpeg(pixels, filename, stream, has_tags)


def _open(fp: Any = None, *more: Any, **others: Any) -> Image.Image | None:
    file = None if others or (more and more != ("r",)) else open_at_once(fp)
    if file is None and local.cache and type(fp) in _PATHS:
        return local.cache.open(str(fp), lambda stream: _PILLOWS_OPEN(stream, *more, **others))
    return file


def _is_open_jpeg(stream: Any) -> bool:
    is_open = type(stream.raw) is io.FileIO and not stream.closed
    return is_open and str(stream.name).lower().endswith(_JPEG_ENDINGS)


def _cached(data: Any, size: Any, mode: Any, stream: Any) -> DeferredImage:
    handle = local.cache and local.cache.handle(data, size, stream=stream)
    options = kernel.Options(checks_size=False, opened=handle) if handle else kernel.CHECKED
    return DeferredImage(data, size, mode, options)


def load_by_pillow(file: Any, name: str, load: Any = ImageFile.ImageFile.load) -> Any:
    """Stands for `load(file)` of a file that has tiles. `name` is what explain() calls it."""

    def decode(file: Any) -> Any:
        report, start = local.report, perf_counter()
        report[DECODED, f"Pillow ({name})"] += 1
        access = load(file)
        report[DECODE_SECONDS] += perf_counter() - start  # type: ignore[assignment]
        report[PIXEL_BYTES] += DEPTHS.get(file.mode, 4) * file.width * file.height
        return access

    with deferring(False):
        access = local.cache.load(file, decode) if local.cache else decode(file)
    return NONE if access is None else access


def _load(image: Any) -> pending.PixelAccess | None:
    names = image.__dict__
    return None if names.get("_readonly", names.get("readonly")) else access_of(image, True)


def _load_file(file: Any) -> Any:
    """Reads and checks a file where Pillow would decode it, so that any error is raised here."""
    if access := pending.load_jpeg(file):
        return access
    if not getattr(file, "tile", None):
        return _load(file)
    if obstacle := _obstacle_to_deferring(file):
        return load_by_pillow(file, obstacle)
    stream, size = file.fp, file.size
    # Enough for any picture of this size, but not for a whole video that follows it.
    most_bytes = 6 * size[0] * size[1] + (1 << 20)
    try:
        stream.seek(0)
        data = stream.read(-1 if _is_smaller_file(stream, most_bytes) else most_bytes)
    except Exception:
        file.load_prepare()  # as Pillow has done by then
        raise
    if type(data) is not bytes or len(data) >= most_bytes:
        return None
    if type(file) is not JpegImageFile:
        return png.load(file, data) or load_by_pillow(file, "damaged or unusual PNG")
    if kernel.predictable_jpeg_size(data) == size:
        pixels = _cached(data, size, file.mode, stream)
    elif (decoded := _progressive_pixels(file, data)) is not None:
        pixels = DeferredImage.of_pixels(decoded)
    else:
        return _load_with_pillow(file, data)
    file.tile, file.readonly, file.map = [], 0, None
    pending.make_pending(file, pixels)
    pending.note_jpeg(pixels, pixels.held_bytes())
    if file._exclusive_fp:
        stream.close()
    file.fp = None
    return access_of(file)


def _progressive_pixels(file: Any, data: bytes) -> Any:
    """Decoded at once, since only that shows whether a later scan is faulty."""
    is_usual = "progressive" in file.info and kernel.jpeg_size(data) == file.size
    is_exact = is_usual and probes.is_exact("progressive")
    return kernel.decode_progressive(data, file.size, file.mode) if is_exact else None


def _is_smaller_file(stream: Any, size: int) -> bool:
    """Whether the file is smaller than the read that is asked of it.

    Such a file is better read whole: a read allocates all that it is asked for, with the GIL.
    """
    is_file = type(stream) is io.BufferedReader and type(stream.raw) is io.FileIO
    return is_file and 0 < os.fstat(stream.fileno()).st_size < size


def _obstacle_to_deferring(file: Any) -> str | None:
    mode, stream = file.mode, file.fp
    if type(file) is not JpegImageFile:
        if local.cache or not png.can_defer(file):  # a cache keeps what Pillow has decoded
            return str(file.format)
    elif mode not in pending.MODES or (local.cache and "progressive" in file.info):
        return "progressive JPEG" if mode in pending.MODES else f"{mode} JPEG"
    elif file.decoderconfig or file.tile != [("jpeg", (0, 0, *file.size), 0, (mode, ""))]:
        return "JPEG after draft()"
    elif not probes.is_exact("decode"):
        return "with another JPEG library"
    # A short read from any other stream could pass for the end of the file.
    if not isinstance(stream, io.BufferedIOBase | io.FileIO):
        return f"{file.format} from an unusual stream"
    if file.__dict__.get(pending.CORE, 0) is not None:  # an earlier load has failed
        return f"damaged or unusual {file.format}"
    return None


def _load_with_pillow(file: Any, data: bytes) -> Any:
    """Has Pillow decode the bytes that have been read already."""
    stream, copy = file.fp, io.BytesIO(data)
    file.fp = copy
    try:
        return load_by_pillow(file, "damaged or unusual JPEG")
    finally:
        if file.fp is copy:
            file.fp = stream
        if copy.closed:
            stream.close()


@patch(
    "PIL.Image",
    When.IMAGES,
    ["open", "Image.load", "PIL.ImageFile.ImageFile.load", "PIL.JpegImagePlugin.JpegImageFile"],
    needs=["Image._new", "core.map_buffer", "PIL.ImageFile.ImageFile.__init__:decoderconfig"],
    loss=Loss.SPEED,
)
def defer_loading(_: Any) -> None:
    """A file is read and checked, and left undecoded. The classes get descriptors that make the
    pixels and parse the header when anything asks for them. An image that has them never does."""
    pending.allow_pending_images()
    add_shortcut(Image.open, _open)
    add_shortcut(Image.Image.load, _load)
    add_shortcut(ImageFile.ImageFile.load, _load_file)
