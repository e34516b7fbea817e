"""Shortcuts for loading, which leave a JPEG undecoded."""

import io
import os
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from ...cache.files import read_through_cache
from ...cache.formats import FRAMED_FORMATS, TILED_FORMATS, load_by_pillow
from ...cache.pixels import OpenedJpeg
from .. import kernel, pending, probes
from ..image import DeferredImage
from ..local import BY_KERNEL, PIXEL_BYTES, local
from .diverting import add_shortcut

_ALREADY_CHECKED = kernel.Options(checks_size=False)
# Before 11.1, Pillow resolves a Path for the image's `filename`.
_PATHS = (
    (str, type(Path())) if tuple(map(int, Image.__version__.split(".")[:2])) >= (11, 1) else (str,)
)


def _open_through_cache(pillows_open: Any, fp: Any = None, *more: Any, **others: Any) -> Any:
    """`Image.open` of a path, from bytes that the cache may hold."""
    if not (local.cache and type(fp) in _PATHS and (data := read_through_cache(str(fp)))):
        return None
    try:
        file = pillows_open(io.BytesIO(data), *more, **others)
    except Exception:  # Pillow raises it again, with the path
        return None
    file.filename, file._exclusive_fp = str(fp), True
    return file if file.format in TILED_FORMATS or file.format in FRAMED_FORMATS else None


def _load(image: Any) -> pending.PixelAccess | None:
    names = image.__dict__
    return None if names.get("_readonly", names.get("readonly")) else pending.access_of(image)


def _load_file(file: Any) -> Any:
    """Reads and checks a JPEG where Pillow would decode it, so that any error is raised here."""
    if not file.__dict__.get("tile"):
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
    if kernel.predictable_jpeg_size(data) != size:
        return _load_with_pillow(file, data)
    local.report[BY_KERNEL] += 1
    pending.note_source(len(data))
    file.tile, file.readonly, file.map = [], 0, None
    local.report[PIXEL_BYTES] += len(file.mode) * size[0] * size[1]
    options = _ALREADY_CHECKED
    if local.cache:
        options = kernel.Options(checks_size=False, opened=OpenedJpeg(data, size, stream=stream))
    pending.make_pending(file, DeferredImage(data, size, file.mode, options))
    if file._exclusive_fp:
        stream.close()
    file.fp = None
    return pending.access_of(file)


def _is_smaller_file(stream: Any, size: int) -> bool:
    """Whether the file is smaller than the read that is asked of it.

    Such a file is better read whole: a read allocates all that it is asked for, with the GIL.
    """
    is_file = type(stream) is io.BufferedReader and type(stream.raw) is io.FileIO
    return is_file and 0 < os.fstat(stream.fileno()).st_size < size


def _obstacle_to_deferring(file: Any) -> str | None:
    if type(file) is not JpegImageFile:
        return str(file.format)
    mode, stream = file.mode, file.fp
    if mode not in pending.MODES or "progressive" in file.info:
        return "progressive JPEG" if mode in pending.MODES else f"{mode} JPEG"
    if file.decoderconfig or file.tile != [("jpeg", (0, 0, *file.size), 0, (mode, ""))]:
        return "JPEG after draft()"
    # A short read from any other stream could pass for the end of the file.
    if not isinstance(stream, io.BufferedIOBase | io.FileIO):
        return "JPEG from an unusual stream"
    if file.__dict__.get(pending.CORE, 0) is not None:  # an earlier load has failed
        return "damaged or unusual JPEG"
    return None if probes.is_exact("decode") else "with another JPEG library"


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


def hook_files() -> None:
    add_shortcut(Image.open, partial(_open_through_cache, Image.open))
    add_shortcut(Image.Image.load, _load)
    add_shortcut(ImageFile.ImageFile.load, _load_file)
