"""Reduces a batch to a checksum for each field of each sample, so that no batch has to be kept."""

import zlib
from collections import UserList
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...isolation import kinds

_MOST_DEPTH = 12
_SHOWN_VALUES = 8  # a sample's field with more is kept only as a checksum


class Entry(NamedTuple):
    field: str  # as it would be reached from the batch, such as "[1]['boxes']"
    row: int | None  # the sample's position in the batch, if the field belongs to one sample
    value: str  # the value itself if it is short, or else its checksum


def digest(batch: Any, size: int | None) -> list[Entry]:
    """Checksums a batch. `size` is its number of samples, or None without batching."""
    return list(_entries(batch, "", None, size, _MOST_DEPTH))


def _entries(
    value: Any, field: str, row: int | None, size: int | None, depth: int
) -> Iterator[Entry]:
    if isinstance(value, torch.Tensor | np.ndarray | Image.Image):
        values = _as_array(value)
        dtype = getattr(value, "dtype", None) or value.mode  # type: ignore[union-attr]
        shape = (
            tuple(value.shape)
            if isinstance(value, torch.Tensor) and not value.is_nested
            else values.shape
        )
        yield Entry(field, row, f"{type(value).__name__} of {dtype} and shape {shape}")
        if values.dtype.hasobject:
            yield from _entries(values.tolist(), field, row, size, depth - 1)
        elif row is None and shape[:1] == (size,):
            yield from (Entry(field, number, _show(each)) for number, each in enumerate(values))
        else:
            yield Entry(field, row, _show(values))
    elif isinstance(value, set | frozenset):
        yield Entry(field, row, _shorten(sorted(map(repr, value))))
    elif (parts := _parts(value)) is None or not depth:
        # An object's default repr holds its address.
        has_repr = type(value).__repr__ is not object.__repr__
        yield Entry(field, row, _shorten(value) if has_repr else type(value).__name__)
    else:
        yield Entry(field, row, f"{type(value).__name__} of {len(parts)}")
        by_sample = row is None and _is_list_of_samples(value, size)
        for number, (step, part) in enumerate(parts):
            yield from _entries(part, field + step, number if by_sample else row, size, depth - 1)


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple | UserList):
        return [(f"[{number}]", item) for number, item in enumerate(value)]
    if kinds.is_frame(value):
        return [(".index", value.index.to_numpy()), (".values", value.to_numpy())]
    if kinds.copyable_base(type(value)) and type(value) not in kinds.ATOMS:
        return [(f".{name}", held) for name, held in kinds.attributes_of(value)] or None
    return None


def _is_list_of_samples(value: Any, size: int | None) -> bool:
    """Whether a batch has one item for each sample. `[images, labels]` never has."""
    if not isinstance(value, list | tuple) or len(value) != size:
        return False
    return not any(getattr(item, "shape", ())[:1] == (size,) for item in value)


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu()
    tensor = torch.nested.to_padded_tensor(tensor, 0) if tensor.is_nested else tensor.to_dense()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.resolve_conj()
    is_unknown_to_numpy = tensor.is_floating_point() and tensor.dtype.itemsize < 4
    return (tensor.float() if is_unknown_to_numpy else tensor).numpy()


def _show(values: Any) -> str:
    if values.size <= _SHOWN_VALUES:
        return repr(values.tolist())
    return f"checksum {zlib.crc32(values.tobytes()):08x}"


def _shorten(value: Any) -> str:
    text = repr(bytes(value) if isinstance(value, memoryview) else value)
    return (
        text
        if len(text) <= 80
        else f"{text[:40]}... (checksum {zlib.crc32(ascii(text).encode()):08x})"
    )
