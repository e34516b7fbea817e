"""Chooses the route for a dataset as it is now, and says why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset, default_collate

from .arrays import PixelsRoute, TensorsRoute
from .base import Epoch, Route
from .catalog import Catalog
from .images import ImagesRoute
from .leaves import FUSE_ADVICE, Kind
from .python import PythonRoute
from .stream import StreamRoute

_MORE_WORKERS = "more workers, while there are free cores or the storage is slow"


@dataclass(frozen=True)
class Choice:
    name: str  # "images", "arrays" or "python"
    why: str
    faster: str
    make: Callable[[Epoch], Route]
    catalog: Catalog | None = None  # on a native route

    def __str__(self) -> str:
        leaves = self.catalog.native_leaves() if self.catalog else []
        plans = dict.fromkeys("; ".join(map(str, leaf.plan.stages)) for leaf in leaves)
        steps = [f"steps:  {plan}" for plan in plans if plan]
        route = self.name if self.catalog is None else f"{self.name} (native)"
        return "\n".join(
            [f"route:  {route}", f"why:    {self.why}", *steps, f"faster: {self.faster}"]
        )


def choose(loader: Any) -> Choice:
    """Raises if `loader.native` is True and only the Python route is left."""
    choice = _choose(loader)
    if loader.native and choice.catalog is None:
        raise ValueError(f"native=True, but {choice.why}")
    return choice


def _choose(loader: Any) -> Choice:
    dataset, batch_size = loader.dataset, loader.batch_size
    if isinstance(dataset, IterableDataset):
        why = f"{type(dataset).__qualname__} is an iterable dataset, so its own __iter__ runs"
        return Choice("python", why, FUSE_ADVICE, lambda epoch: StreamRoute(epoch, batch_size))
    catalog = Catalog(dataset, recognises=loader.native is not False)

    def python(why: str, faster: str) -> Choice:
        return Choice("python", why, faster, lambda epoch: PythonRoute(epoch, catalog))

    if loader.native is False:
        return python("native=False was passed", "leave it out")
    kinds = {leaf.kind for leaf in catalog.leaves}
    collate_fn, batched = loader.collate_fn, loader.batch_sampler is not None
    has_init = loader.worker_init_fn is not None and loader.num_workers > 0
    if not kinds & {Kind.FILES, Kind.PIXELS}:
        if Kind.OPAQUE in kinds:
            leaf = next(leaf for leaf in catalog.leaves if leaf.kind is Kind.OPAQUE)
            return python(leaf.obstacle, leaf.advice)
        if not batched or collate_fn is not default_collate or _concatenates(dataset):
            return python(
                "a custom collate_fn, batch_size=None or a ConcatDataset needs the rows of the "
                "TensorDataset one by one",
                "use one TensorDataset, a batch size and the default collate_fn",
            )
        why = "a TensorDataset: one gather per tensor makes a batch"
        return Choice(
            "arrays",
            why,
            "larger batches",
            lambda epoch: TensorsRoute(epoch, catalog, has_init),
            catalog,
        )

    name = "images" if Kind.FILES in kinds else "arrays"
    if obstacle := _obstacle_to_whole_batches(catalog, batched):
        why = f"the kernel runs sample by sample, since {obstacle[0]}"
        return Choice(
            name, why, obstacle[1], lambda epoch: PythonRoute(epoch, catalog, True), catalog
        )
    route = ImagesRoute if name == "images" else PixelsRoute
    why = "the dataset and every step are known, so the kernel writes straight into the batch"
    if collate_fn is not default_collate:
        faster = "the default collate_fn spares a copy; mix or reshape the batch in the loop"
    else:
        faster = _MORE_WORKERS if name == "images" else "larger batches"
    return Choice(
        name, why, faster, lambda epoch: route(epoch, catalog, collate_fn, has_init), catalog
    )


def _concatenates(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is ConcatDataset


def _obstacle_to_whole_batches(catalog: Catalog, batched: bool) -> tuple[str, str] | None:
    """What it is, and what would be faster."""
    if not batched:
        return "batch_size is None", "give a batch size"
    for leaf in catalog.leaves:
        if leaf.kind is Kind.OPAQUE:
            return leaf.obstacle, leaf.advice
        if not leaf.plan.is_all_native:
            return "some steps run as written", "replace them with steps that the kernel knows"
    if any(leaf.kind is not Kind.FILES for leaf in catalog.leaves) and _concatenates(
        catalog.dataset
    ):
        return "data in memory is concatenated", "join the arrays into one dataset"
    formats = {leaf.row_maker and leaf.row_maker.format for leaf in catalog.leaves}
    if None in formats or len(formats) > 1:
        return "the samples need not be tensors of one size", "end with a crop and ToTensor"
    return None
