"""Calls the C kernel, and hands it through Pillow whatever it declines to decode itself."""

import math
import sys
import warnings
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from time import perf_counter
from typing import Any, cast

import numpy as np
from PIL import Image

from . import decoding

try:
    from . import _kernel
except ImportError as error:
    _SUPPLIER = (
        "xcode-select --install; brew install jpeg-turbo"
        if sys.platform == "darwin"
        else "apt install gcc libjpeg62-turbo-dev (Debian), libjpeg-turbo8-dev (Ubuntu), or "
        "dnf install gcc libjpeg-turbo-devel"
    )
    _REMEDY = (
        "It does not build on Windows itself, but does under WSL."
        if sys.platform == "win32"
        else f"Building it needs a C compiler and libjpeg-turbo's headers: {_SUPPLIER}. Then "
        "install threadloader again with pip's --force-reinstall --no-deps --no-cache-dir."
    )
    MISSING: str | None = (
        f"threadloader's native kernel is missing ({error}), so images load through Pillow at "
        f"about the speed of torch's loader. {_REMEDY}"
    )
    INSTRUCTION_SET = ""
else:
    MISSING = None
    INSTRUCTION_SET = _kernel.instruction_sets()[0]

Source = str | bytes | np.ndarray  # a path, a file's bytes, or uint8 pixels (H, W, 3)


class Status(IntEnum):
    """Mirrors csrc/image.h."""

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


@cache
def warn_if_missing() -> None:
    if MISSING:
        warnings.warn(MISSING, stacklevel=2)


def _pixel_limit() -> float:
    """Where Pillow refuses an image. At half of this it only warns."""
    return 2 * (Image.MAX_IMAGE_PIXELS or math.inf)


def jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Width and height, if the kernel can decode these bytes."""
    return _kernel.jpeg_size(data, _pixel_limit())


class Recolouring(IntEnum):
    """Mirrors csrc/simd.h."""

    CONTRAST = 0
    SATURATION = 1
    HUE = 2


# ITU-R 601 out of 65536. Pillow-SIMD, whose versions end in .postN, keeps one bit less.
_LUMA = (19596, 38470, 7470) if "post" in Image.__version__ else (19595, 38470, 7471)
_MOST_AMOUNT = 256  # a greater factor moves no level further


def recolour(pixels: np.ndarray, kind: Recolouring, amount: float) -> np.ndarray:
    """Contiguous RGB pixels after that change, as torchvision makes it on a PIL image."""
    out = np.empty_like(pixels)
    _kernel.recolour(pixels, out, kind, min(amount, _MOST_AMOUNT), _LUMA, INSTRUCTION_SET)
    return out


@dataclass(frozen=True, eq=False)
class Recipe:
    program: bytes
    table: np.ndarray
    reduced_decode: bool = False

    def render(
        self,
        sources: Sequence[Source],
        out: np.ndarray,
        name_of: Callable[[int], str],
        key: int = 0,
        position: int = 0,
        progress: Progress | None = None,
    ) -> list[tuple[int, Exception]]:
        """Makes out[i] from sources[i], drawing from `key` and `position + i`.

        `out` has shape (N, 3, H, W) and is laid out channels first or last. Returns the offset
        and the error of each sample that failed, named by `name_of(offset)`.
        """
        progress = Progress() if progress is None else progress
        failures: list[tuple[int, Exception]] = []
        for offset, status in self._run(sources, out, key, position, progress):
            if status == Status.DECLINED:
                progress[Progress.CURRENT] = offset
                try:
                    pixels = self._decode(sources[offset], name_of(offset), progress)
                except Exception as error:
                    failures.append((offset, error))
                    continue
                retry = self._run(
                    [pixels], out[offset : offset + 1], key, position + offset, progress
                )
                status = retry[0][1] if retry else Status.DONE
            if status != Status.DONE:
                kind, reason = _ERRORS[Status(status)]
                failures.append((offset, kind(f"cannot transform {name_of(offset)}: {reason}")))
        return failures

    def render_grey(
        self, pixels: np.ndarray, out: np.ndarray, name_of: Callable[[int], str], key: int
    ) -> list[tuple[int, Exception]]:
        """Like `render`, for grey images of shape (N, H, W) and an `out` of one channel."""
        if not self.program:
            _kernel.look_up(np.ascontiguousarray(pixels), self.table[0], out)
            return []
        as_rgb = np.broadcast_to(pixels[..., None], (*pixels.shape, 3))
        three = np.empty((len(out), 3, *out.shape[2:]), out.dtype)
        failures = self.render(list(as_rgb), three, name_of, key)
        out[:, 0] = three[:, 0]
        return failures

    @staticmethod
    def _decode(source: Any, name: str, progress: Progress) -> np.ndarray:
        start = perf_counter()
        data = decoding.read(source, name) if isinstance(source, str) else source
        read = perf_counter()
        pixels = np.asarray(decoding.decode(data, name))
        progress[Progress.READ] += read - start
        progress[Progress.DECODE] += perf_counter() - read
        return pixels

    def _run(
        self,
        sources: Sequence[Source],
        out: np.ndarray,
        key: int,
        position: int,
        progress: Progress,
    ) -> list[tuple[int, int]]:
        channels_last = not out.flags.c_contiguous
        return _kernel.run(
            tuple(sources),
            out.transpose(0, 2, 3, 1) if channels_last else out,
            out.shape[3],
            out.shape[2],
            channels_last,
            self.program,
            self.table,
            key,
            position,
            _pixel_limit(),
            self.reduced_decode,
            INSTRUCTION_SET,
            progress,
        )
