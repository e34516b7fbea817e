"""Generated IDX files."""

import struct


def idx_bytes(values):
    return struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape) + values.tobytes()
