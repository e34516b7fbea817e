"""Reads the IDX files in which MNIST comes."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 8
_DEFLATE_MAX_RATIO = 1032
_CHUNK = 1 << 20


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Returns the uint8 array in a gzipped or plain IDX file. A damaged one raises ValueError."""
    with open(path, "rb") as file:
        size = path.stat().st_size
        try:
            if file.peek(2).startswith(_GZIP_MAGIC):
                with gzip.GzipFile(fileobj=file) as unpacked:
                    return _parse(unpacked, dimensions, size * _DEFLATE_MAX_RATIO)
            return _parse(file, dimensions, size)
        except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"cannot read {path} as an IDX file: {error}") from error


def _parse(file: io.BufferedIOBase, dimensions: int, most_bytes: int) -> np.ndarray:
    magic = bytes([0, 0, _UNSIGNED_BYTE, dimensions])
    header = file.read(4 + 4 * dimensions)
    if len(header) < 4 + 4 * dimensions:
        raise ValueError("it is too short for a header")
    if not header.startswith(magic):
        raise ValueError(f"it starts with {header[:4].hex()}, not {magic.hex()}")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    count = math.prod(shape)
    if count > most_bytes:
        raise ValueError(f"its header gives the shape {shape}, which the file is too small to hold")
    # Memory grows with the bytes that are really there, never with what the header claims.
    values = bytearray()
    while len(values) <= count and (chunk := file.read(_CHUNK)):
        values += chunk
    if len(values) != count:
        amount = "fewer" if len(values) < count else "more"
        raise ValueError(f"it holds {amount} values than the shape {shape} in its header")
    return np.frombuffer(values, np.uint8).reshape(shape)
