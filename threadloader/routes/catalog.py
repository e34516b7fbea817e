"""Sees through Subset and ConcatDataset to the datasets that hold the samples."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from ..vision.pipeline import Stage, describe, make_stages
from ..vision.recognise import flatten, known_name
from .recognition import InnerDataset, Kind, is_unmodified, path_in, recognise
from .records import name_sample

Locate = Callable[[Any], tuple[InnerDataset, Any]]  # from an index to its dataset and index there


class Catalog:
    """A dataset taken apart into its inner ones. Indexing it loads samples natively if it can."""

    def __init__(
        self, dataset: Any, recognises: bool = True, like: "Catalog | None" = None
    ) -> None:
        """`like` is a catalog with the very same transforms, whose stages are used again."""
        self.dataset = dataset
        self.inner: list[InnerDataset] = []
        self._stages: dict[tuple[int, str], list[Stage]] = like._stages if like else {}
        made = self._stages

        def stages_for(transform: Any, mode: str) -> list[Stage]:
            if (id(transform), mode) not in made:
                made[id(transform), mode] = make_stages([transform], mode)
            return made[id(transform), mode]

        def add(each: Any) -> InnerDataset:
            self.inner.append(recognise(each, stages_for) if recognises else InnerDataset(each))
            return self.inner[-1]

        self.locate = _locator(dataset, add)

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

    def signature(self) -> list[object]:
        """A summary that is equal for copies of a dataset which give the same samples."""
        return [_signature_of(inner) for inner in self.recognised()]

    def callables(self) -> list[object]:
        """The transforms, of which each worker runs its own copy."""
        images = [inner for inner in self.inner if inner.has_images]
        steps = [step for inner in images for step in flatten(inner.dataset.transform)]
        return [*steps, *(inner.target_transform for inner in images)]


def _locator(dataset: Any, add: Callable[[Any], InnerDataset]) -> Locate:
    if is_unmodified(dataset, Subset):
        in_parent, indices = _locator(dataset.dataset, add), dataset.indices
        return lambda index: in_parent(indices[index])
    if is_unmodified(dataset, ConcatDataset):
        parts = [_locator(each, add) for each in dataset.datasets]
        ends = list(dataset.cumulative_sizes)

        def locate(index: Any) -> tuple[InnerDataset, Any]:
            if not -ends[-1] <= index < ends[-1]:
                kind = ValueError if index < 0 else IndexError  # as torch has it
                raise kind(f"index {index} is outside a ConcatDataset of length {ends[-1]}")
            index = index % ends[-1]
            part = bisect_right(ends, index)
            return parts[part](index - ends[part - 1] if part else index)

        return locate
    inner = add(dataset)
    return lambda index: (inner, index)


def _signature_of(inner: InnerDataset) -> object:
    if inner.kind is Kind.TENSORS:
        return [(tensor.shape, tensor.dtype) for tensor in inner.dataset.tensors]
    length, stages = len(inner.dataset), describe(inner.stages)
    transform = [repr(step) for step in flatten(inner.dataset.transform) if known_name(step)]
    ends = [inner.record(end)[0] for end in (0, -1)] if length and inner.kind is Kind.FILES else []
    return length, ends, transform, stages, inner.options, inner.target_transform is None
