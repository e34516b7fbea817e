"""Reads and decodes image files through Pillow, with errors that name the file."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import Image, UnidentifiedImageError


@dataclass(frozen=True)
class Options:
    exif_orientation: bool = False  # turn the picture upright as its metadata says
    reduced_decode: bool = False  # let the kernel decode a large JPEG at 1/2, 1/4 or 1/8


def read(path: str | os.PathLike[str], name: str) -> bytes:
    with _naming(name), open(path, "rb", buffering=0) as file:
        return file.read()


def decode(data: bytes, name: str, exif_orientation: bool = False) -> Image.Image:
    """The RGB image in a file's bytes. `name` is how errors refer to the file."""
    with _naming(name):
        if not data:
            raise UnidentifiedImageError("the file is empty")
        return _open(data).convert("RGB")


def metadata(data: bytes) -> dict[Any, Any]:
    """The `info` that the decoded image would carry."""
    try:
        return _open(data).info
    except Exception:  # the kernel reads some files that Pillow does not
        return {}


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        raise UnidentifiedImageError("cannot identify image file") from None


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
