"""Has samples render straight into their rows of the batch, so that collating copies nothing.

One batch shows which of a sample's tensors end up being stacked. In the next, those get rows.
"""

from collections.abc import Callable
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from .memory import SampleMemory

Format = tuple[tuple[int, ...], np.dtype]
Layout = dict[int, Format]  # the tensors that are stacked, by their number among a sample's
Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

_DTYPES = {torch.uint8: "u1", torch.float16: "f2", torch.float32: "f4", torch.float64: "f8"}
_IN_TORCH = {np.dtype(name): dtype for dtype, name in _DTYPES.items()}


class _Column:
    """One tensor of the batch, and how many of its rows have been handed out."""

    __slots__ = ("tensor", "array", "format", "used", "is_in_batch")

    def __init__(self, tensor: torch.Tensor, format: Format) -> None:
        self.tensor, self.format, self.used, self.is_in_batch = tensor, format, 0, False
        self.array: Any = tensor.detach().numpy()  # which every row keeps alive

    def holds(self, samples: Any) -> bool:
        """Whether stacking these tensors would give what its rows hold."""
        shape, dtype = self.format[0], self.tensor.dtype
        address, step = self.tensor.data_ptr(), self.array.strides[0]
        if self.is_in_batch or len(samples) != len(self.array):
            return False
        for each in samples:
            if type(each) is not torch.Tensor or not _is_dense(each) or each.data_ptr() != address:
                return False
            if each.shape != shape or each.dtype != dtype:
                return False
            address += step
        return True


class Rows:
    """One worker's memory for the tensors of its samples. It adds what it finds to `layout`."""

    def __init__(self, layout: Layout) -> None:
        self._memory = SampleMemory()
        self._layout, self._stacked = layout, layout.copy()
        self._columns: dict[int, _Column] = {}
        self._first: dict[int, tuple[int, ref[Any], Format]] = {}  # the first sample's, by address
        self._allocate: Allocate | None = None
        self._count = self._number = self._step = 0
        self._is_first = self._are_kept = False

    def begin(self, count: int, allocate: Allocate | None) -> None:
        """Starts a batch of `count` samples. Without `allocate`, they get no rows."""
        self._allocate = None if self._are_kept else allocate
        self._columns, self._first, self._count = {}, {}, count
        self._number = self._step = 0
        self._is_first = self._allocate is not None

    def next_sample(self) -> None:
        """Call before each sample. If they are loaded all at once, they make one column."""
        self._is_first &= not self._step
        self._number, self._step = 0, 1

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """As np.empty."""
        number, format = self._number, (shape, dtype)
        self._number += self._step
        if self._is_first:
            return self._first_empty(number, format)
        column = self._columns.get(number)
        if column is None or column.format != format or column.used == self._count:
            return self._memory.empty(shape, dtype)
        column.used += 1
        return column.array[column.used - 1]

    def _first_empty(self, number: int, format: Format) -> np.ndarray:
        shape, dtype = format
        self._is_first = bool(self._step)
        if self._allocate and self._stacked.get(number) == format:
            tensor = self._allocate((self._count, *shape), _IN_TORCH[dtype])
            self._columns[number] = column = _Column(tensor, format)
            column.used, array = 1, column.array[0]
        else:
            array = self._memory.empty(shape, dtype)
        if dtype in _IN_TORCH:
            self._first[array.__array_interface__["data"][0]] = number, ref(array), format
        return array

    def collate(self, samples: list[Any]) -> Any:
        """As default_collate. It empties `samples`, to see whether anything else keeps them."""
        stacked: Layout = {}
        stack = default_collate_fn_map[torch.Tensor]

        def take_rows(tensors: Any, **options: Any) -> Any:
            first = tensors[0]
            found = self._first.get(first.data_ptr()) if _is_dense(first) else None
            if found and found[1]() is not None and first.shape == found[2][0]:
                stacked[found[0]] = found[2]
                column = self._columns.get(found[0])
                if column and column.holds(tensors):
                    column.is_in_batch = True
                    return column.tensor
            return stack(tensors, **options)

        batch = collate(samples, collate_fn_map={**default_collate_fn_map, torch.Tensor: take_rows})
        samples.clear()
        if stacked and not self._stacked:
            self._memory = SampleMemory()  # whose blocks the rows replace
        self._stacked = stacked
        self._layout.update(stacked)
        for column in self._columns.values():
            rows, column.array = ref(column.array), None
            if rows() is not None:  # the dataset would see the loop's edits, and pin whole batches
                self._are_kept = True
                if column.is_in_batch:
                    column.tensor.set_(
                        column.tensor.untyped_storage().clone(), 0, column.tensor.shape, ()
                    )
        return batch

    @property
    def may_spare_a_copy(self) -> bool:
        return bool(self._first)

    def end(self) -> None:
        self.begin(0, None)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return is_strided and tensor.is_contiguous() and not tensor.requires_grad
