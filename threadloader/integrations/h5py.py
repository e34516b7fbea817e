"""Reads plain slices of an HDF5 dataset without h5py's lock, which is one for the whole process."""

import itertools
import math
import os
import sys
from functools import wraps
from typing import Any

import deflate
import numpy as np

from ..images.local import local
from ..patching import Loss, When, patch

_LEAST_BYTES = 8 << 10  # of a chunk. h5py is quicker with less.
_LEAST_CONTIGUOUS_BYTES = 128 << 10
_MOST_WASTE = 2  # times the bytes that are wanted, in one read of a contiguous dataset
_CHUNKS_FOR_A_READ = 200  # an index of all chunks is made once it costs about as much as the reads
_DEFLATE, _SHUFFLE = 1, 2  # HDF5's numbers for its filters
_ATTRIBUTE = "_threadloader_layout"
_UNKNOWN: Any = object()

Box = list[range]


class _Contiguous:
    def __init__(self, dataset: Any, descriptor: int, offset: int) -> None:
        self._descriptor, self._offset, self._dtype = descriptor, offset, dataset.dtype
        shape, width = dataset.shape, self._dtype.itemsize
        self._strides = [width * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def read(self, box: Box) -> np.ndarray | None:
        shape, width = [*map(len, box)], self._dtype.itemsize
        start = sum(each[0] * stride for each, stride in zip(box, self._strides, strict=True))
        stop = width + sum(x[-1] * stride for x, stride in zip(box, self._strides, strict=True))
        wanted = width * math.prod(shape)
        if wanted < _LEAST_CONTIGUOUS_BYTES or stop - start > _MOST_WASTE * wanted:
            return None
        span = np.empty((stop - start) // width, self._dtype)
        count = os.preadv(self._descriptor, [span.view(np.uint8).data], self._offset + start)
        if count != span.nbytes:
            return None
        return np.ascontiguousarray(np.ndarray(shape, self._dtype, span, 0, self._strides))


class _Chunked:
    def __init__(self, dataset: Any, descriptor: int, is_shuffled: bool) -> None:
        self._id, self._descriptor, self._is_shuffled = dataset.id, descriptor, is_shuffled
        self._shape, self._dtype = dataset.chunks, dataset.dtype
        self._bytes = math.prod(self._shape) * self._dtype.itemsize
        self._grid = [-(-whole // x) for whole, x in zip(dataset.shape, self._shape, strict=True)]
        self._reads, self._places = 0, None
        # As h5py does, or reading a chunk's rows one by one would inflate it for each.
        self._recent: dict[tuple[int, ...], np.ndarray] = {}
        self._most_recent = self._id.get_access_plist().get_chunk_cache()[1] // self._bytes

    def read(self, box: Box) -> np.ndarray | None:
        shape = (*map(len, box),)
        pieces = [_pieces(each, side) for each, side in zip(box, self._shape, strict=True)]
        if shape == self._shape and sum(map(len, pieces)) == len(shape):  # it is one whole chunk
            return self._load((*(each[0][0] for each in pieces),))
        out = np.empty(shape, self._dtype)
        for parts in itertools.product(*pieces):
            cell, inside, outside = zip(*parts, strict=True)
            if (chunk := self._recent.get(cell)) is None and (chunk := self._load(cell)) is None:
                return None
            out[outside] = chunk[inside]
            if chunk[inside].size < chunk.size and self._most_recent:
                if len(self._recent) >= self._most_recent:
                    self._recent = {}
                self._recent[cell] = chunk
        return out

    def _load(self, cell: tuple[int, ...]) -> np.ndarray | None:
        data = deflate.zlib_decompress(self._stored(cell), self._bytes)
        if len(data) != self._bytes:
            return None
        values = np.frombuffer(data, np.uint8)
        if self._is_shuffled:
            values = np.stack([*values.reshape(self._dtype.itemsize, -1)], axis=1)
        return values.view(self._dtype).reshape(self._shape)

    def _stored(self, cell: tuple[int, ...]) -> bytes:
        """A chunk's bytes in the file. Empty if it was never written, or has skipped a filter."""
        self._reads += 1
        if self._places is None and self._reads * _CHUNKS_FOR_A_READ > math.prod(self._grid):
            self._places = self._index() if self._reads > 8 else None
        if self._places is None:
            corner = tuple(at * side for at, side in zip(cell, self._shape, strict=True))
            skipped, data = self._id.read_direct_chunk(corner)
            return b"" if skipped else data
        offset, size = self._places[cell].tolist()
        return os.pread(self._descriptor, size, offset)

    def _index(self) -> Any:
        chunks: list[Any] = []
        self._id.chunk_iter(chunks.append)
        rows = [(*x.chunk_offset, x.byte_offset, x.size) for x in chunks if not x.filter_mask]
        table = np.array(rows, np.int64).reshape(-1, len(self._shape) + 2)
        places = np.zeros((*self._grid, 2), np.int64)
        places[tuple((table[:, :-2] // self._shape).T)] = table[:, -2:]
        return places


def _pieces(wanted: range, side: int) -> list[tuple[int, slice, slice]]:
    """For each chunk along one axis: its number, the part of it, and where that goes."""
    pieces = []
    for number in range(wanted.start // side, wanted[-1] // side + 1):
        start, stop = max(wanted.start, number * side), min(wanted.stop, (number + 1) * side)
        inside = slice(start - number * side, stop - number * side)
        pieces.append((number, inside, slice(start - wanted.start, stop - wanted.start)))
    return pieces


def _layout_of(dataset: Any) -> _Contiguous | _Chunked | None:
    h5py, dtype, chunks = sys.modules["h5py"], dataset.dtype, dataset.chunks
    if dtype.kind not in "iuf" or dtype.metadata or not dtype.isnative or dtype.itemsize > 8:
        return None
    if chunks and math.prod(chunks) * dtype.itemsize < _LEAST_BYTES:
        return None
    file, made = h5py.h5i.get_file_id(dataset.id), dataset.id.get_create_plist()
    is_plain_file = file.get_access_plist().get_driver() == h5py.h5fd.SEC2
    is_still = file.get_intent() == h5py.h5f.ACC_RDONLY  # and so no reader beside a writer
    if not (is_plain_file and is_still) or file.get_create_plist().get_userblock():
        return None
    if made.get_external_count() or dataset.id.get_type() != h5py.h5t.py_create(dtype):
        return None
    filters = [made.get_filter(number)[0] for number in range(made.get_nfilters())]
    if chunks and filters in ([_DEFLATE], [_SHUFFLE, _DEFLATE]):
        return _Chunked(dataset, file.get_vfd_handle(), _SHUFFLE in filters)
    if made.get_layout() == h5py.h5d.CONTIGUOUS and (offset := dataset.id.get_offset()):
        return _Contiguous(dataset, file.get_vfd_handle(), offset)
    return None


def _box_of(key: Any, shape: tuple[int, ...]) -> tuple[Box, list[int]] | None:
    """The range along each axis, and the shape of the result, for integers and plain slices."""
    parts = [*key] if type(key) is tuple else [key]
    ellipses = [at for at, part in enumerate(parts) if part is Ellipsis]
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + bool(ellipses))
    box, kept = [], []
    for part, length in zip(parts, shape, strict=True):
        if type(part) is slice and part.step in (None, 1):
            box.append(range(length)[part])
            kept.append(len(box[-1]))
        elif type(part) is int or isinstance(part, np.integer):
            box.append(range(start := range(length)[part], start + 1))
        else:
            return None
    return (box, kept) if box and all(box) else None


def _read(dataset: Any, args: Any) -> Any:
    """`dataset[args]`, or None if that is for h5py."""
    names = vars(dataset)
    if (layout := names.get(_ATTRIBUTE, _UNKNOWN)) is None:
        return None
    try:
        if (found := _box_of(args, dataset.shape)) is None:
            return None
        box, shape = found
        if layout is _UNKNOWN:
            # Some programs open a dataset for each small read, which the checks would slow down.
            if math.prod(shape) < _LEAST_BYTES // 8 and not names.get("_was_read"):
                names["_was_read"] = True
                return None
            layout = names[_ATTRIBUTE] = _layout_of(dataset)
        values = layout and layout.read(box)
        # Once the file is closed, its descriptor may be another's.
        return None if values is None or not dataset.id.valid else values.reshape(shape)[()]
    except Exception:  # h5py meets it again, and says what is wrong
        return None


@patch(
    "h5py",
    When.IMAGES,
    ["Dataset.__getitem__"],
    needs=["h5d.DatasetID.chunk_iter", "h5d.DatasetID.read_direct_chunk", "os.preadv"],
    loss=Loss.SPEED,
)
def _read_without_the_lock(h5py: Any) -> None:
    """A plain slice of numbers in a read-only file is read and inflated without h5py's lock."""
    original = h5py.Dataset.__getitem__

    @wraps(original)
    def __getitem__(self: Any, args: Any, *more: Any, **others: Any) -> Any:
        values = _read(self, args) if local.defers and not (more or others) else None
        return original(self, args, *more, **others) if values is None else values

    h5py.Dataset.__getitem__ = __getitem__
