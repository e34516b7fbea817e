"""Calls the C kernel, and hands it through Pillow whatever it declines to decode itself."""

import math
import sys
import threading
import warnings
from array import array
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image

from . import decoding
from .local import deferring
from .program import Size

try:
    from . import _kernel
except ImportError as error:
    _SUPPLIER = {
        "darwin": "xcode-select --install; brew install jpeg-turbo",
        "win32": "Visual Studio's Build Tools, and conda install -c conda-forge libjpeg-turbo or "
        "libjpeg-turbo's own installer",
    }.get(
        sys.platform,
        "apt install gcc libjpeg-dev python3-dev, or dnf install gcc libjpeg-turbo-devel "
        "python3-devel",
    )
    MISSING: str | None = (
        f"threadloader's native kernel is missing ({error}), so images load through Pillow at "
        "about the speed of torch's loader. Building it needs a C compiler and libjpeg-turbo's "
        f"headers: {_SUPPLIER}. Then install threadloader again with pip's --force-reinstall "
        "--no-deps --no-cache-dir, and with THREADLOADER_REQUIRE_KERNEL=1 set to see any error."
    )
    INSTRUCTION_SET = ""
else:
    MISSING = None
    INSTRUCTION_SET = _kernel.instruction_sets()[0]

Source = str | bytes | np.ndarray  # a path, a file's bytes, or uint8 pixels: (H, W) or (H, W, C)
Failures = list[tuple[int, Exception]]

IDENTITY_TABLE = np.tile(np.arange(256, dtype=np.uint8), (3, 1))


class Status(IntEnum):
    """The kernel's outcome for one image. It mirrors csrc/image.h."""

    DONE = 0
    DECLINED = 1
    CROP_TOO_LARGE = 2
    BAD_SIZE = 3
    WRONG_OUTPUT_SIZE = 4
    NO_MEMORY = 5


_ERRORS = {
    Status.CROP_TOO_LARGE: (ValueError, "Required crop size is larger than the image"),
    Status.BAD_SIZE: (ValueError, "the transform makes its width or height zero or absurdly large"),
    Status.WRONG_OUTPUT_SIZE: (ValueError, "the transform does not give it the size of its batch"),
    Status.NO_MEMORY: (MemoryError, "there is not enough memory for it"),
}


class Progress(array):
    """What the kernel reports while it runs; other threads may read it."""

    CURRENT, READ, DECODE, TRANSFORM = range(4)

    def __new__(cls) -> "Progress":
        return cast(Progress, super().__new__(cls, "d", bytes(32)))


class _Thread(threading.local):
    """Each thread's Progress, for the calls that bring none of their own."""

    def __init__(self) -> None:
        self.progress = Progress()


_thread = _Thread()


def seconds_spent() -> float:
    """This thread's total time in the kernel, which is time without the GIL."""
    return _thread.progress[Progress.DECODE] + _thread.progress[Progress.TRANSFORM]


def seconds_decoding() -> float:
    """This thread's total time in decoding, which is what a cache can save."""
    return _thread.progress[Progress.DECODE]


@cache
def warn_if_missing() -> None:
    if MISSING:
        warnings.warn(MISSING, stacklevel=2)


def _pixel_limit() -> float:
    """The number of pixels above which Pillow refuses an image. At half of it, it warns."""
    return 2 * (Image.MAX_IMAGE_PIXELS or math.inf)


def jpeg_size(data: bytes) -> Size | None:
    """Width and height, if the kernel can decode these bytes."""
    return _kernel.jpeg_size(data, _pixel_limit(), False)


def predictable_jpeg_size(data: bytes) -> Size | None:
    """Width and height, if decoding these bytes is sure to succeed and to give Pillow's pixels."""
    return _kernel.jpeg_size(data, math.inf, True)


def look_up(levels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Writes the value of each level, in a table of one channel."""
    _kernel.look_up(np.ascontiguousarray(levels), table[0], out)


def stat_files(paths: tuple[str, ...]) -> list[tuple[int, int, int, int] | None]:
    return [None] * len(paths) if MISSING else _kernel.stat_files(paths)


def read_whole_file(path: str, size: int) -> tuple[bytes | None, float]:
    return _kernel.read_whole_file(path, size)


class Options(NamedTuple):
    """How `render` reads its sources."""

    name_of: Callable[[int], str] = lambda offset: "the image"  # for errors
    reduced_decode: bool = False
    key: int = 0  # source i draws from this and `position + i`
    position: int = 0
    progress: Progress | None = None
    checks_size: bool = True  # against PIL.Image.MAX_IMAGE_PIXELS
    opened: Any = None  # a deferred image's OpenedJpeg, if its thread has a cache


def render(
    sources: tuple[Source, ...],
    programs: tuple[bytes, ...],
    out: np.ndarray,
    channels_last: bool,
    table: np.ndarray,
    options: Options,
) -> Failures:
    """Makes out[i] from sources[i] and programs[i], with each level looked up in `table`.

    `out` is contiguous, of shape (N, C, H, W) or (N, H, W, C). Four channels are RGB as Pillow
    holds it. Returns the offset and the error of each sample that failed.
    """
    name_of, reduced_decode, key, position, progress, checks_size, _ = options
    if channels_last:
        _, height, width, channels = out.shape
    else:
        _, channels, height, width = out.shape
    progress, limit = progress or _thread.progress, _pixel_limit() if checks_size else math.inf
    failures: Failures = []
    for offset, status in _kernel.run(
        *(sources, programs, out, width, height, channels, channels_last, table),
        *(key, position, limit, reduced_decode, INSTRUCTION_SET, progress),
    ):
        progress[Progress.CURRENT] = offset
        name = name_of(offset)
        try:
            if status != Status.DECLINED:
                kind, reason = _ERRORS[Status(status)]
                raise kind(f"cannot transform {name}: {reason}")
            pixels, row = _decode(sources[offset], name, progress), slice(offset, offset + 1)
            alone = Options(lambda _, name=name: name, False, key, position + offset)  # type: ignore[misc]
            for _, error in render((pixels,), programs[row], out[row], channels_last, table, alone):
                raise error
        except Exception as error:
            failures.append((offset, error))
    return failures


def _decode(source: Any, name: str, progress: Progress) -> np.ndarray:
    start = perf_counter()
    data = decoding.read(source, name) if isinstance(source, str) else source
    read = perf_counter()
    with deferring(False):  # or the file would come back to the kernel
        pixels = np.asarray(decoding.decode(data, name))
    progress[Progress.READ] += read - start
    progress[Progress.DECODE] += perf_counter() - read
    return pixels
