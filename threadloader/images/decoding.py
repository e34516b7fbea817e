"""Reads and decodes image files through Pillow, with errors that name the file."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from .local import DECODED, local
from .quiet import quiet_pillow

MAX_SCANS = 500  # as in csrc/jpeg.c; an ordinary progressive file has about 10

_JPEG_START, _START_OF_SCAN, _END_OF_IMAGE = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9"
_STARTS_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# The end of the image, or a marker that a length follows.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HOLDERS_OF_ORIENTATION = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_CLIPPED = (
    "This folder has 16-bit grey files, and Pillow clips every level above 255 to white, as it "
    "does under torch's loader. threadloader.datasets.ImageFolder keeps their top 8 bits instead."
)


@dataclass(frozen=True)
class Options:
    exif_orientation: bool = False  # turn the picture upright as its metadata says
    reduced_decode: bool = False  # let the kernel decode a large JPEG at 1/2, 1/4 or 1/8


def read(path: str | os.PathLike[str], name: str) -> bytes:
    with _naming(name), open(path, "rb", buffering=0) as file:
        return file.read()


def decode(data: bytes, name: str, exif_orientation: bool = False) -> Image.Image:
    """The RGB image in a file's bytes. `name` is how errors refer to the file."""
    with _naming(name), quiet_pillow():
        file = _open(data)
        if not local.defers:  # or the hooks report it
            local.report[DECODED, f"Pillow ({file.format})"] += 1
        image = _to_rgb(file)
        return _turn(image, _orientation_of(file)) if exif_orientation else image


def decode_as_torchvision(data: bytes, name: str) -> Image.Image:
    """The same, with none of our departures from Pillow."""
    with _naming(name):
        return to_rgb_as_torchvision(Image.open(io.BytesIO(data)))


def to_rgb_as_torchvision(file: Image.Image) -> Image.Image:
    if _is_deep_grey(file):
        warnings.warn(_CLIPPED, stacklevel=1)
    return file.convert("RGB")


def upright(image: Image.Image) -> Image.Image:
    """Turns an open image as its metadata says."""
    with quiet_pillow():
        image.load()
        return _turn(image, _orientation_of(image))


def metadata(data: bytes) -> dict[Any, Any]:
    """The `info` that a JPEG which the kernel has accepted would carry."""
    try:
        with quiet_pillow():
            return JpegImageFile(io.BytesIO(data)).info
    except Exception:  # the kernel reads some files that Pillow does not
        return {}


def jpeg_turn(data: bytes, name: str) -> tuple[Image.Transpose | None, dict[Any, Any]]:
    """What turns the image upright, and the `info` that it carries then."""
    with _naming(name), quiet_pillow():
        file = _open(data)
        orientation = _orientation_of(file)
    turn = _TURNS.get(orientation)
    return turn, file.info if turn is None else _without_orientation(file.info)


def channels(data: bytes | memoryview) -> int:
    """Returns the number of channels, 1 or 3, of a JPEG that the kernel has accepted."""
    at = 2
    while data[at + 1] not in _STARTS_OF_FRAME:
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4])
    return data[at + 9]


def identify(data: bytes, name: str) -> str:
    """Returns a file's format, such as "JPEG", judged by its contents."""
    with _naming(name), quiet_pillow():
        return _open(data).format or "unknown"


def _open(data: bytes, may_hide_exif: bool = True) -> Image.Image:
    """Reads the header and enforces the limits. No memory is taken for pixels yet."""
    if not data:
        raise UnidentifiedImageError("the file is empty")
    is_jpeg = data.startswith(_JPEG_START)
    if is_jpeg and _has_too_many_scans(data):
        raise OSError(f"it has more than {MAX_SCANS} scans, which is the limit for a JPEG")
    try:
        file = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        if is_jpeg and may_hide_exif:  # an older Pillow gives up on some damaged EXIF
            return _open(data.replace(b"Exif\0\0", bytes(6), 1), may_hide_exif=False)
        raise UnidentifiedImageError("cannot identify image file") from None
    except Image.DecompressionBombError:
        raise Image.DecompressionBombError(
            f"it has more than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0)} pixels; "
            "raise PIL.Image.MAX_IMAGE_PIXELS, which is half that, if you trust the file"
        ) from None
    if is_jpeg:
        # libjpeg cannot pause an arithmetic-coded file between two of Pillow's blocks.
        file.decodermaxblock = len(data)
    return file


def _has_too_many_scans(data: bytes) -> bool:
    """Whether a JPEG has too many scans to decode.

    Each scan costs a pass over the whole image, however few bytes it has.
    """
    if data.count(_START_OF_SCAN) <= MAX_SCANS:
        return False
    # Those bytes also occur in metadata and after the image, so follow the markers as libjpeg does.
    scans, at = 0, 2
    while scans <= MAX_SCANS and (marker := _MARKER.search(data, at)):
        if marker[0] == _END_OF_IMAGE:
            break
        scans += marker[0] == _START_OF_SCAN
        at = marker.end() + max(int.from_bytes(data[marker.end() : marker.end() + 2]), 2)
    return scans > MAX_SCANS


def _is_deep_grey(file: Image.Image) -> bool:
    # Mode I also stands for signed and 32-bit samples, whose range nothing tells.
    return file.mode.startswith("I;16") or file.mode == "I" and file.format in ("PNG", "PPM")


def _to_rgb(file: Image.Image) -> Image.Image:
    if not _is_deep_grey(file):
        return file.convert("RGB")
    # Pillow would clip these to white. The top 8 bits are what it keeps of 16-bit colour.
    file.load()
    bits = getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    image = Image.fromarray((np.asarray(file) >> (bits - 8)).astype(np.uint8)).convert("RGB")
    image.info = {key: value for key, value in file.info.items() if key != "transparency"}
    return image


def _orientation_of(file: Image.Image) -> int:
    if file.format == "TIFF":  # Pillow always turns these itself
        return 1
    try:
        orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _TURNS else 1
    except Exception:  # damaged metadata is no reason to lose the picture
        return 1


def _turn(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    turned = image.transpose(_TURNS[orientation])
    turned.info = _without_orientation(turned.info)
    return turned


def _without_orientation(info: dict[Any, Any]) -> dict[Any, Any]:
    """Drops the metadata that holds the orientation, so no later step turns the image again.

    Editing damaged EXIF instead can fail.
    """
    return {key: value for key, value in info.items() if key not in _HOLDERS_OF_ORIENTATION}


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError, Image.DecompressionBombError) as error:
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, f"cannot load {name}: {error.strerror}") from error
        raise type(error)(f"cannot load {name}: {error}") from error
    except Exception as error:  # Pillow's parsers raise many kinds on a damaged file
        raise OSError(f"cannot load {name}: {type(error).__name__}: {error}") from error
