"""Checksums of shared data: a quick one from a few samples of it, and a full one piece by piece."""

import math
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from . import kinds

_SAMPLED_VALUES = 509  # prime, so that the samples do not line up with one column
_SAMPLED_ITEMS = 31
_ALL = slice(None)
_ITEMS_PER_PIECE = 128
_BYTES_PER_PIECE = 1 << 20


def pieces_of(value: Any) -> tuple[int, Callable[[int], Any]]:
    """Divides data into pieces that are quick to checksum: how many, and how to get one."""
    kind, step = type(value), _ITEMS_PER_PIECE
    rows: Any = None
    if issubclass(kind, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # one that numpy cannot show
            return pieces_of(value.detach().numpy())
    elif issubclass(kind, np.ndarray) and value.size > 1:
        rows = np.asarray(value)
        rows = rows.reshape(-1, order="A") if rows.flags.forc else rows
        step = step if rows.dtype.hasobject else max(_BYTES_PER_PIECE * len(rows) // rows.nbytes, 1)
    elif kinds.is_frame(value):
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        parts = [pieces_of(c.to_numpy()) for c in columns if isinstance(c.dtype, np.dtype)]
        flat = [(get, number) for count, get in parts for number in range(count)]
        return len(flat), lambda number: flat[number][0](flat[number][1])
    elif issubclass(kind, dict):
        rows = list(dict.values(value))
    elif issubclass(kind, list | tuple):
        rows = value if kind in (list, tuple) else list(kinds.items_of(value))
    if rows is None:
        return 1, lambda number: value
    return math.ceil(len(rows) / step), lambda number: rows[number * step : (number + 1) * step]


def full_checksum(piece: Any) -> int | None:
    """Checksums all that the piece holds. None if it is changing right now."""
    sink = _Checksum()
    try:
        _Describer(sink, pickle.HIGHEST_PROTOCOL).dump(piece)
    except RuntimeError:
        return None
    return sink.value


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _Describer(pickle.Pickler):
    """Serialises data for a checksum, at C speed and without running objects' pickling code."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is id:  # which stands for every constructor, since nothing is ever unpickled
            return NotImplemented
        if issubclass(kind, np.generic):
            return id, (value.tobytes(),)
        if issubclass(kind, np.ndarray) and value.nbytes <= 2 * _BYTES_PER_PIECE:
            return id, (), value.tolist() if value.dtype.hasobject else zlib.crc32(value.tobytes())
        if issubclass(kind, np.ndarray | torch.Tensor):
            return id, (_look_at(value, _SAMPLED_VALUES)[0],)
        base: Any = None if issubclass(kind, Dataset) else kinds.copyable_base(kind)
        if base is None:
            return id, (id(value),)
        items = (
            base.items(value)
            if issubclass(base, dict)
            else getattr(base, "__iter__", _no_items)(value)
        )
        return id, (), (list(items), list(kinds.attributes_of(value)))


def _no_items(value: Any) -> tuple[()]:
    return ()


def spot_checksum(value: Any, depth: int) -> Any:
    """Checksums a sample of the data.

    That is a few dozen evenly spaced items, `depth` objects of each, or some hundred numbers.
    """
    try:
        mark, items = _look_at(value, _SAMPLED_VALUES)
        return mark, [list(islice(_marks_within(item), depth)) for item in items]
    except RuntimeError:  # a dict in it is changing size right now
        return None


def _marks_within(item: Any) -> Iterator[Any]:
    queue = [item]
    for value in queue:
        mark, items = _look_at(value, _SAMPLED_ITEMS)
        queue += items
        yield mark


def _look_at(value: Any, most_values: int) -> tuple[Any, list[Any]]:
    """Returns a summary of `value` itself, and some of the objects in it."""
    kind = type(value)
    if kind in (int, float, str, bool):
        return hash(value), []  # unlike a NaN itself, its hash stays equal
    if issubclass(kind, torch.Tensor):
        version = 0 if value.is_inference() else value._version
        with suppress(TypeError, RuntimeError):  # one that numpy cannot show
            return (version, _look_at(value.detach().numpy(), most_values)[0]), []
        return version, []
    if kinds.is_frame(value):
        rows = value.iloc[:: max(len(value) // _SAMPLED_ITEMS, 1)]
        columns = rows.iloc[:, :_SAMPLED_ITEMS].items() if value.ndim == 2 else [(None, rows)]
        # Any other kind of column makes new objects whenever it is read.
        return value.shape, [c.to_numpy() for _, c in columns if isinstance(c.dtype, np.dtype)]
    if issubclass(kind, np.ndarray):
        count = _SAMPLED_ITEMS if value.dtype.hasobject else most_values
        places = np.arange(count) * (value.size - 1) // (count - 1) if value.size > count else _ALL
        sample = np.asarray(value).flat[places]
        return (None, list(sample)) if value.dtype == object else (sample.tobytes(), [])
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        length = base.__len__(value)
        step = max(length // _SAMPLED_ITEMS, 1)
        return length, list(base.__getitem__(value, slice(None, None, step)))
    if issubclass(kind, dict):
        return dict.__len__(value), list(islice(dict.values(value), _SAMPLED_ITEMS))
    if kind not in kinds.ATOMS and kinds.copyable_base(kind):
        held = [each for _, each in islice(kinds.attributes_of(value), _SAMPLED_ITEMS)]
        return (id(value), len(held)), held
    return id(value), []
