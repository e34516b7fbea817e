from typing import Any

def run(
    sources: tuple[Any, ...],
    programs: tuple[bytes, ...],
    out: Any,
    width: int,
    height: int,
    channels: int,
    channels_last: bool,
    table: Any,
    key: int,
    position: int,
    max_pixels: float,
    reduced_decode: bool,
    instruction_set: str,
    progress: Any,
    /,
) -> list[tuple[int, int]]:
    """Fills `out` with one sample per source; returns (offset, status) of those it could not make.

    A source is a path, a file's bytes, or uint8 pixels of shape (height, width) or with 1, 3 or 4
    channels. Sample i draws from `key` and `position + i`. `progress` is four doubles: the offset
    being worked on, and the running totals of seconds spent reading, decoding and transforming.
    """

def jpeg_size(data: bytes, max_pixels: float, predictable: bool, /) -> tuple[int, int] | None:
    """Width and height, or None for a file that `run` would decline. See csrc/jpeg.h for more."""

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
