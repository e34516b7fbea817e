"""The cache as a dataset's own code meets it, through Pillow."""

import io
from collections.abc import Callable
from typing import Any

from ..transforms.operations import Size
from . import formats
from .cache import Cache
from .files import read_through_cache
from .pixels import OpenedJpeg


class ImageCache(Cache):
    """A cache that implements `images.local.FileCache`. It must be the calling thread's."""

    def read(self, path: str) -> bytes | None:
        return read_through_cache(path)

    def open(self, path: str, pillows_open: Callable[[Any], Any]) -> Any:
        if not (data := self.read(path)):
            return None
        try:
            file = pillows_open(io.BytesIO(data))
        except Exception:  # Pillow raises it again, with the path
            return None
        file.filename, file._exclusive_fp = path, True
        is_served = file.format in formats.TILED_FORMATS or file.format in formats.FRAMED_FORMATS
        return file if is_served else None

    def load(self, file: Any, load: Callable[[Any], Any]) -> Any:
        return formats.load(self, file, load)

    def handle(self, data: bytes, size: Size, reduced: bool = False, stream: Any = None) -> Any:
        return OpenedJpeg(data, size, reduced, stream)
