"""A shortcut for the slowest part of Pillow's JPEG header parser, which is Python."""

import io
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from PIL import ImageFile, JpegImagePlugin
from PIL._binary import i16be

from ..local import deferring
from .diverting import NONE, add_shortcut


def _read_quantization(file: Any, marker: int) -> Any:
    """Parses a quantization segment, memoised: a dataset has few different tables."""
    length = file.fp.read(2)
    for number, table in _tables_in(length + ImageFile._safe_read(file.fp, i16be(length) - 2)):
        file.quantization[number] = table[:]
    return NONE


@lru_cache(maxsize=256)
def _tables_in(segment: bytes) -> list[tuple[int, list[int]]]:
    file: Any = SimpleNamespace(fp=io.BytesIO(segment), quantization={})
    with deferring(False):
        JpegImagePlugin.DQT(file, 0xFFDB)
    return list(file.quantization.items())


def hook_headers() -> None:
    add_shortcut(JpegImagePlugin.DQT, _read_quantization)
