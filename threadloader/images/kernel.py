"""Calls the C kernel, and hands it through Pillow whatever it declines to decode itself."""

import math
import sys
import threading
import warnings
from array import array
from enum import IntEnum
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image

from ..transforms.operations import Size
from . import decoding
from .local import deferring
from .program import Opcode

if sys.platform == "win32":
    import msvcrt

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

Source = Any  # a JPEG file's bytes, Scanlines, or uint8 pixels of shape (H, W) or (H, W, C)
# A file's bytes. If it is a plain JPEG, also its mode, size, header's length and if it has tags.
OpenedJpeg = tuple[Any, str | None, Size, int, bool]

IDENTITY_TABLE = np.tile(np.arange(256, dtype=np.uint8), (3, 1))
_LARGE_BYTES = 8 << 20  # of a batch that would not stay in the cache until it is read


class Scanlines(NamedTuple):
    """A PNG's inflated rows, each after the number of its filter."""

    rows: bytearray
    width: int
    channels: int

    @property
    def nbytes(self) -> int:
        return len(self.rows)

    def to_array(self) -> np.ndarray:
        """All the pixels, with their alpha, which rendering drops."""
        height = len(self.rows) // (1 + self.width * self.channels)
        _kernel.unfilter(self, out := np.empty((height, self.width, self.channels), np.uint8))
        return out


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

    CURRENT, READ, DECODE, TRANSFORM, OPCODES = range(5)

    def __new__(cls) -> "Progress":
        return cast(Progress, super().__new__(cls, "d", bytes(40)))

    def since(self, before: "array[float]") -> dict[str, float]:
        """The seconds by stage since `before`, which is a copy of this."""
        stages = {"read": self.READ, "decode": self.DECODE, "transform": self.TRANSFORM}
        return {stage: self[slot] - before[slot] for stage, slot in stages.items()}

    def take_operations(self) -> list[str]:
        """Names the operations that have run since the last call."""
        bits, self[self.OPCODES] = int(self[self.OPCODES]), 0
        return _names_of(bits)


@cache
def _names_of(bits: int) -> list[str]:
    return [code.name.lower() for code in Opcode if bits >> code & 1]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.progress = Progress()


_thread = _Thread()


def progress() -> Progress:
    """This thread's running totals. They are times without the GIL."""
    return _thread.progress


def error_for(status: int, name: str) -> Exception:
    kind, reason = _ERRORS[Status(status)]
    return kind(f"cannot transform {name}: {reason}")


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


def decode_progressive(data: bytes, size: Size, mode: str) -> np.ndarray | None:
    """All the pixels of a progressive JPEG that is sound and complete. They are Pillow's."""
    out, start = np.empty((*size[::-1], 4)[: 2 + (mode == "RGB")], np.uint8), perf_counter()
    is_done = _kernel.decode_progressive(data, out)
    _thread.progress[Progress.DECODE] += perf_counter() - start
    return out if is_done else None


def source_of(descriptor: int) -> tuple[int]:
    """A file that Python has open, as a source for `open_jpegs`."""
    if sys.platform == "win32":
        return (msvcrt.get_osfhandle(descriptor),)
    return (descriptor,)


def open_jpegs(sources: tuple[Any, ...], most_bytes: int) -> list[OpenedJpeg | None]:
    """Reads and checks the first few of these paths or bytes. See `_kernel.open_jpegs`."""
    return _kernel.open_jpegs(sources, most_bytes, _thread.progress)


def join_png_chunks(file: bytes, start: int) -> tuple[memoryview, int]:
    """The contents of the IDAT chunks from `start` on, and where the last one's end."""
    length, end = _kernel.join_png_chunks(file, start, out := np.empty(len(file), np.uint8))
    return out.data[:length], end


def look_up(levels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Writes the value of each level, in a table of one channel."""
    _kernel.look_up(np.ascontiguousarray(levels), table[0], out)


def stat_files(paths: tuple[str, ...]) -> list[tuple[int, int, int, int] | None]:
    return [None] * len(paths) if MISSING else _kernel.stat_files(paths)


def read_whole_file(path: str, size: int) -> tuple[bytes | None, float]:
    return _kernel.read_whole_file(path, size)


class Options(NamedTuple):
    """How `render` reads its sources."""

    name: str = "the image"  # for errors
    reduced_decode: bool = False
    checks_size: bool = True  # against PIL.Image.MAX_IMAGE_PIXELS
    opened: Any = None  # the cache's handle on the file, if its thread has a cache


CHECKED = Options(checks_size=False)


def render(
    sources: tuple[Source, ...],
    programs: tuple[bytes, ...],
    out: np.ndarray,
    channels_last: bool,
    table: np.ndarray,
    options: Options = CHECKED,
) -> None:
    """Makes out[i] from sources[i] and programs[i], with each level looked up in `table`.

    `out` is contiguous, of shape (N, C, H, W) or (N, H, W, C), and one image needs no N. Four
    channels are RGB as Pillow holds it.
    """
    name, reduced, checks_size, _ = options
    limit = _pixel_limit() if checks_size else math.inf
    for offset, status in _kernel.run(
        sources,
        programs,
        out,
        channels_last,
        getattr(out.base, "nbytes", 0) >= _LARGE_BYTES,
        table,
        limit,
        reduced,
        INSTRUCTION_SET,
        _thread.progress,
    ):
        if status != Status.DECLINED:
            raise error_for(status, name)
        start = perf_counter()
        with deferring(False):  # or the file would come back to the kernel
            pixels = np.asarray(decoding.decode(bytes(sources[offset]), name))
        _thread.progress[Progress.DECODE] += perf_counter() - start
        row = out if out.ndim == 3 else out[offset]
        render((pixels,), (programs[offset],), row, channels_last, table, Options(name))
