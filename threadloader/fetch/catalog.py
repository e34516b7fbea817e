"""Sees through Subset and ConcatDataset to the datasets that hold the samples."""

import pickle
from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from ..images.pipeline import AsWritten, Stage, make_stages
from .recognition import InnerDataset, Kind, is_unmodified, path_in, recognise
from .records import name_sample

_MOST_PARTS_AT_ONCE = 32  # each takes up to a millisecond

Locate = Callable[[Any], tuple[InnerDataset, Any]]  # from an index to its dataset and index there


class _StageCache:
    """Makes stages once for each transform. Where many parts each have their own, once for all
    that are native and pickle alike."""

    def __init__(self) -> None:
        self._by_identity: dict[tuple[int, str], list[Stage]] = {}
        self._by_content: dict[tuple[bytes, str], list[Stage]] = {}
        self._native_count = 0

    def get(self, transform: Any, mode: str) -> list[Stage]:
        if (id(transform), mode) not in self._by_identity:
            self._by_identity[id(transform), mode] = self._make(transform, mode)
        return self._by_identity[id(transform), mode]

    def _make(self, transform: Any, mode: str) -> list[Stage]:
        content = b""
        if self._native_count > _MOST_PARTS_AT_ONCE:
            with suppress(Exception):  # a lambda, say
                content = pickle.dumps(transform)
        if (content, mode) in self._by_content:
            return self._by_content[content, mode]
        stages = make_stages([transform], mode)
        if not any(isinstance(stage, AsWritten) for stage in stages):
            self._native_count += 1
            if content:
                self._by_content[content, mode] = stages
        return stages


class _Parts:
    """The inner datasets that a catalog has found so far. A class of its own, to avoid a cycle."""

    def __init__(self, recognise: Callable[[Any], InnerDataset], lazy: bool) -> None:
        self.inner: list[InnerDataset] = []
        self.wrappers: list[Any] = []  # the Subsets and ConcatDatasets
        self.unopened = 0
        self._recognise, self._lazy = recognise, lazy

    def locator(self, dataset: Any) -> Locate:
        if is_unmodified(dataset, Subset):
            self.wrappers.append(dataset)
            in_parent, indices = self.locator(dataset.dataset), dataset.indices
            return lambda index: in_parent(indices[index])
        if not is_unmodified(dataset, ConcatDataset):
            inner = self._recognise(dataset)
            self.inner.append(inner)
            return lambda index: (inner, index)
        self.wrappers.append(dataset)
        datasets, ends, parts = dataset.datasets, list(dataset.cumulative_sizes), {}
        if self._lazy and len(datasets) > _MOST_PARTS_AT_ONCE:
            self.unopened += len(datasets)
        else:
            parts = {number: self.locator(each) for number, each in enumerate(datasets)}

        def locate(index: Any) -> tuple[InnerDataset, Any]:
            if not -ends[-1] <= index < ends[-1]:
                kind = ValueError if index < 0 else IndexError  # as torch has it
                raise kind(f"index {index} is outside a ConcatDataset of length {ends[-1]}")
            index = index % ends[-1]
            part = bisect_right(ends, index)
            if part not in parts:
                parts[part] = self.locator(datasets[part])
                self.unopened -= 1
            return parts[part](index - ends[part - 1] if part else index)

        return locate


class Catalog:
    """A dataset taken apart into its inner ones. Indexing it loads samples natively if it can."""

    def __init__(
        self,
        dataset: Any,
        recognises: bool = True,
        like: "Catalog | None" = None,
        lazy: bool = False,
    ) -> None:
        """`like` is a catalog with the very same transforms, whose stages are used again. If
        `lazy`, the parts of a long ConcatDataset are added only when an index leads to them."""
        self.dataset = dataset
        self._stages: _StageCache = like._stages if like else _StageCache()
        known = partial(recognise, stages_for=self._stages.get)
        self._parts = _Parts(known if recognises else InnerDataset, lazy)
        self.inner, self.wrappers = self._parts.inner, self._parts.wrappers
        self.locate = self._parts.locator(dataset)

    def open_parts(self, indices: Iterable[Any]) -> None:
        """Adds the parts of a lazy catalog that these indices lead to."""
        for index in indices if self._parts.unopened else ():
            with suppress(Exception):  # it is raised again when that sample is loaded
                self.locate(index)

    def __getitem__(self, index: Any) -> Any:
        inner, inner_index = self.locate(index)
        return inner.sample(inner_index, index)

    def path_of(self, index: Any) -> str | None:
        try:
            inner, inner_index = self.locate(index)
            return path_in(inner.dataset, inner_index)
        except Exception:  # the index may be the very thing that is wrong
            return None

    def name_of(self, index: Any) -> str:
        return name_sample(index, self.path_of(index))

    def recognised(self) -> list[InnerDataset]:
        return [inner for inner in self.inner if inner.kind is not Kind.UNKNOWN]
