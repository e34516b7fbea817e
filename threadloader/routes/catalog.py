"""Sees through Subset and ConcatDataset to the datasets that hold the samples."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from ..vision.plan import Plan, make_plan
from ..vision.translation import flatten, known_name
from .leaves import Kind, Leaf, is_unmodified, path_in, recognise

Locate = Callable[[Any], tuple[Leaf, Any]]


class Catalog:
    """The dataset as it is now. Indexing it gives the dataset's samples, natively where it can."""

    def __init__(self, dataset: Any, recognises: bool = True) -> None:
        self.dataset = dataset
        self.leaves: list[Leaf] = []
        plans: dict[tuple[int, int], Plan] = {}

        def plan_for(transform: Any, channels: int) -> Plan:
            if (id(transform), channels) not in plans:
                plans[id(transform), channels] = make_plan(transform, channels)
            return plans[id(transform), channels]

        leaves = self.leaves

        def leaf_for(inner: Any) -> Leaf:
            leaves.append(recognise(inner, plan_for) if recognises else Leaf(inner, Kind.OPAQUE))
            return leaves[-1]

        self.locate = _locator(dataset, leaf_for)

    def __getitem__(self, index: Any) -> Any:
        leaf, inner = self.locate(index)
        return leaf.sample(inner, index)

    def path_of(self, index: Any) -> str | None:
        try:
            leaf, inner = self.locate(index)
            return path_in(leaf.dataset, inner)
        except Exception:  # the index may be the very thing that is wrong
            return None

    def native_leaves(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.kind is not Kind.OPAQUE]

    def settings(self) -> list[Any]:
        """Equal for two catalogs, such as a worker's and the loop's, that give the same samples."""
        return [_settings_of(leaf) for leaf in self.native_leaves()]

    def user_objects(self) -> list[Any]:
        """The callables that a worker runs its own copy of."""
        leaves = [leaf for leaf in self.native_leaves() if leaf.kind is not Kind.TENSORS]
        steps = [step for leaf in leaves for step in flatten(leaf.dataset.transform)]
        return [*steps, *(leaf.target_transform for leaf in leaves)]


def _locator(dataset: Any, leaf_for: Callable[[Any], Leaf]) -> Locate:
    if is_unmodified(dataset, Subset):
        inner, indices = _locator(dataset.dataset, leaf_for), dataset.indices
        return lambda index: inner(indices[index])
    if is_unmodified(dataset, ConcatDataset):
        parts = [_locator(each, leaf_for) for each in dataset.datasets]
        ends = list(dataset.cumulative_sizes)

        def locate(index: Any) -> tuple[Leaf, Any]:
            if not -ends[-1] <= index < ends[-1]:
                kind = ValueError if index < 0 else IndexError  # as torch has it
                raise kind(f"index {index} is outside a ConcatDataset of length {ends[-1]}")
            index = index % ends[-1]
            part = bisect_right(ends, index)
            return parts[part](index - ends[part - 1] if part else index)

        return locate
    leaf = leaf_for(dataset)
    return lambda index: (leaf, index)


def _settings_of(leaf: Leaf) -> Any:
    length = len(leaf.dataset)
    if leaf.kind is Kind.TENSORS:
        return [(tensor.shape, tensor.dtype) for tensor in leaf.dataset.tensors]
    transform = [repr(step) for step in flatten(leaf.dataset.transform) if known_name(step)]
    ends = [leaf.record(end)[0] for end in (0, -1)] if length and leaf.kind is Kind.FILES else []
    return (
        length,
        ends,
        transform,
        [*map(str, leaf.plan.stages)],
        leaf.options,
        leaf.target_transform is None,
    )
