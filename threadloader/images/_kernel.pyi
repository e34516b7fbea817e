from collections.abc import Callable
from typing import Any

def run(
    sources: tuple[Any, ...],
    programs: tuple[bytes, ...],
    out: Any,
    channels_last: bool,
    is_large: bool,
    table: Any,
    max_pixels: float,
    reduced_decode: bool,
    instruction_set: str,
    progress: Any,
    /,
) -> list[tuple[int, int]]:
    """Fills `out` with one sample per source; returns (offset, status) of those it could not make.

    A source is a JPEG file's bytes, a kernel.Scanlines, or uint8 pixels of shape (height, width)
    or with 1, 3 or 4 channels. `progress` is a kernel.Progress.
    """

def draw(
    plan: bytes, size: tuple[int, int], state: Any, flavour: int, exp: Callable[[float], float], /
) -> tuple[bytes, tuple[int, int], int] | int:
    """Returns one image's program, its size after that and a bit for each opcode, or else a status.

    `state` is that of a torch.Generator, which it advances. It may be None if nothing is drawn.
    """

def uniform(state: Any, flavour: int, low: float, high: float, /) -> float: ...
def up_to(state: Any, most: int, /) -> int: ...
def seed(state: Any, value: int, /) -> None: ...
def open_jpegs(
    sources: tuple[Any, ...], most_bytes: int, progress: Any, /
) -> list[tuple[Any, str | None, tuple[int, int], int, bool] | None]:
    """Reads and checks paths or bytes, until about a megabyte has come together.

    None stands for any other source, and for a path that is no readable JPEG of at most that size.
    `kernel.source_of(descriptor)` is like a path, if the file stands at its start. It is moved on.
    A file's contents come as a read-only buffer.
    The mode is None unless csrc/header.h finds the file plain.
    """

def jpeg_size(data: bytes, max_pixels: float, predictable: bool, /) -> tuple[int, int] | None:
    """Width and height, or None for a file that `run` would decline. See csrc/jpeg.h for more."""

def decode_progressive(data: bytes, out: Any, /) -> bool: ...
def join_png_chunks(file: Any, start: int, out: Any, /) -> tuple[int, int]:
    """Returns the length of what it has put into `out`, and where that ended. See csrc/png.h."""

def unfilter(scanlines: tuple[Any, int, int], out: Any, /) -> None:
    """Writes all the pixels, with their alpha."""

def look_up(levels: Any, table: Any, out: Any, /) -> None:
    """Writes the table's value for each byte of `levels`. All three are contiguous."""

def stat_files(paths: tuple[str, ...], /) -> list[tuple[int, int, int, int] | None]:
    """For each regular file: its size, its ctime and mtime in nanoseconds, and its inode."""

def read_whole_file(path: str, size: int, /) -> tuple[bytes | None, float]:
    """The bytes, if it is a readable regular file of that size, and the seconds that it took."""

def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""

def own_decoder_agrees() -> bool:
    """Whether the kernel's decoding passed its trial against libjpeg's, and so is in use."""
