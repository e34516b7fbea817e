"""Sees through Subset and ConcatDataset to the datasets that hold the samples."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..images.planning import Fidelity
from .recognition import Known, is_plain_tensor, is_unmodified, path_in, recognise
from .records import name_sample

Locate = Callable[[Any], tuple[Any, Any]]  # from an index to its dataset and its index there


class Catalog:
    """A dataset as it is now, taken apart as far as it is asked about."""

    def __init__(self, dataset: Any, fidelity: Fidelity = Fidelity.STRIDES) -> None:
        self.dataset, self.fidelity = dataset, fidelity
        self._known: dict[int, Known] = {}

    @cached_property
    def locate(self) -> Locate:
        return _locator(self.dataset)

    def known(self, dataset: Any) -> Known:
        if id(dataset) not in self._known:
            self._known[id(dataset)] = recognise(dataset, self.fidelity)
        return self._known[id(dataset)]

    def all_known(self) -> list[Known]:
        inner = (each for _, each in datasets_in(self.dataset) if not _is_wrapper(each))
        return [*dict.fromkeys(map(self.known, inner))]

    @cached_property
    def inside_subsets(self) -> tuple[Any, list[Any]]:
        """The dataset inside any number of Subsets, and their indices from the outermost on."""
        dataset, tables = self.dataset, []
        while is_unmodified(dataset, Subset):
            indices, dataset = dataset.indices, dataset.dataset
            tables.append(indices.numpy() if is_plain_tensor(indices) else indices)
        return dataset, tables

    def rows(self, indices: Any, length: int) -> np.ndarray | None:
        """A batch's rows in that dataset, which has so many. None for unusual or wrong indices."""
        try:
            for table in self.inside_subsets[1]:
                if type(table) is np.ndarray:
                    indices = table[_integers(indices)]
                else:  # as Subset asks: a pandas Series answers by label, but converts by position
                    indices = [table[index] for index in indices]
            rows = _integers(indices).astype(np.int64, copy=False)
        except Exception:
            return None
        least, most = rows.min(), rows.max()
        return None if least < -length or most >= length else rows % length if least < 0 else rows

    def path_of(self, index: Any) -> str | None:
        try:
            return path_in(*self.locate(index))
        except Exception:  # the index may be the very thing that is wrong
            return None

    def name_of(self, index: Any) -> str:
        return name_sample(index, self.path_of(index))


def datasets_in(dataset: Any, name: str = "dataset") -> Iterator[tuple[str, Any]]:
    """Yields the dataset, and all that lie inside it through Subset and ConcatDataset."""
    yield name, dataset
    if is_unmodified(dataset, Subset):
        yield from datasets_in(dataset.dataset, f"{name}.dataset")
    elif is_unmodified(dataset, ConcatDataset):
        for number, each in enumerate(dataset.datasets):
            yield from datasets_in(each, f"{name}.datasets[{number}]")


def _is_wrapper(dataset: Any) -> bool:
    return is_unmodified(dataset, Subset) or is_unmodified(dataset, ConcatDataset)


def _integers(indices: Any) -> np.ndarray:
    values = np.asarray(indices)
    if values.ndim != 1 or values.dtype.kind not in "iu" or not values.size:
        raise TypeError("not a list of integers")
    return values


def _locator(dataset: Any) -> Locate:
    if is_unmodified(dataset, Subset):
        in_parent, indices = _locator(dataset.dataset), dataset.indices
        return lambda index: in_parent(indices[index])
    if not is_unmodified(dataset, ConcatDataset):
        return lambda index: (dataset, index)
    datasets, ends, locators = dataset.datasets, dataset.cumulative_sizes, {}

    def locate(index: Any) -> tuple[Any, Any]:
        if not -ends[-1] <= index < ends[-1]:
            kind = ValueError if index < 0 else IndexError  # as torch has it
            raise kind(f"index {index} is outside a ConcatDataset of length {ends[-1]}")
        index = index % ends[-1]
        number = bisect_right(ends, index)
        if number not in locators:
            locators[number] = _locator(datasets[number])
        return locators[number](index - ends[number - 1] if number else index)

    return locate
