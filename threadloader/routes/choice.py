"""Chooses the route for a dataset as it is now, and says why."""

from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset, default_collate

from ..settings import Settings
from .arrays import PixelsRoute, TensorsRoute
from .base import Route
from .catalog import Catalog
from .images import ImagesRoute
from .python import NativeSamplesRoute, PythonRoute
from .recognition import FUSE_ADVICE, Kind
from .stream import StreamRoute

_MORE_WORKERS = "more workers, while there are free cores or the storage is slow"


class RouteChoice(NamedTuple):
    """A route and the reasons for it. As a string, it is the text of `explain()`."""

    route: type[Route]
    catalog: Catalog
    why: str
    faster: str
    name: str = "python"  # or, if it is native, "images" or "arrays"

    @property
    def native_catalog(self) -> Catalog | None:
        return None if self.name == "python" else self.catalog

    def __str__(self) -> str:
        recognised = self.catalog.recognised() if self.native_catalog else []
        plans = dict.fromkeys("; ".join(map(str, inner.plan.stages)) for inner in recognised)
        steps = [f"steps:  {plan}" for plan in plans if plan]
        route = f"route:  {self.name}{' (native)' if self.native_catalog else ''}"
        return "\n".join([route, f"why:    {self.why}", *steps, f"faster: {self.faster}"])


def choose_route(settings: Settings) -> RouteChoice:
    """Returns the fastest route that applies. With `native=True`, raises unless it is native."""
    catalog = Catalog(settings.dataset, recognises=settings.native is not False)
    if settings.iterable:
        name = type(settings.dataset).__qualname__
        why = f"{name} is an iterable dataset, so its own __iter__ runs"
        choice = RouteChoice(StreamRoute, catalog, why, FUSE_ADVICE)
    elif settings.native is False:
        choice = RouteChoice(PythonRoute, catalog, "native=False was passed", "leave it out")
    elif any(inner.has_images for inner in catalog.inner):
        choice = _for_images(settings, catalog)
    else:
        choice = _for_other_data(settings, catalog)
    if settings.native and not choice.native_catalog:
        raise ValueError(f"native=True, but {choice.why}")
    return choice


def _for_other_data(settings: Settings, catalog: Catalog) -> RouteChoice:
    for inner in catalog.inner:
        if inner.kind is Kind.UNKNOWN:
            return RouteChoice(PythonRoute, catalog, inner.obstacle, inner.advice)
    if settings.batched and settings.collate_fn is default_collate and not _concatenates(catalog):
        why = "a TensorDataset: one gather per tensor makes a batch"
        return RouteChoice(TensorsRoute, catalog, why, "larger batches", "arrays")
    why = (
        "a custom collate_fn, batch_size=None or a ConcatDataset needs the rows of the "
        "TensorDataset one by one"
    )
    faster = "use one TensorDataset, a batch size and the default collate_fn"
    return RouteChoice(PythonRoute, catalog, why, faster)


def _for_images(settings: Settings, catalog: Catalog) -> RouteChoice:
    has_files = any(inner.kind is Kind.FILES for inner in catalog.inner)
    name = "images" if has_files else "arrays"
    if obstacle := _obstacle_to_whole_batches(catalog, settings.batched):
        why = f"the kernel runs sample by sample, since {obstacle[0]}"
        return RouteChoice(NativeSamplesRoute, catalog, why, obstacle[1], name)
    why = "the dataset and every step are known, so the kernel writes straight into the batch"
    faster = _MORE_WORKERS if has_files else "larger batches"
    if settings.collate_fn is not default_collate:
        faster = "the default collate_fn spares a copy; mix or reshape the batch in the loop"
    return RouteChoice(ImagesRoute if has_files else PixelsRoute, catalog, why, faster, name)


def _concatenates(catalog: Catalog) -> bool:
    dataset: Any = catalog.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is ConcatDataset


def _obstacle_to_whole_batches(catalog: Catalog, batched: bool) -> tuple[str, str] | None:
    """Returns why the kernel cannot write into the batch, and what would let it."""
    if not batched:
        return "batch_size is None", "give a batch size"
    for inner in catalog.inner:
        if inner.kind is Kind.UNKNOWN:
            return inner.obstacle, inner.advice
        if not inner.plan.is_all_native:
            return "some steps run as written", "replace them with steps that the kernel knows"
    if any(inner.kind is not Kind.FILES for inner in catalog.inner) and _concatenates(catalog):
        return "data in memory is concatenated", "join the arrays into one dataset"
    formats = {inner.row_maker and inner.row_maker.format for inner in catalog.inner}
    if None in formats or len(formats) > 1:
        return "the samples need not be tensors of one size", "end with a crop and ToTensor"
    return None
