"""Chooses the route for a dataset as it is now, and says why."""

from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset, default_collate

from ..images.recognise import NotNative
from ..settings import Settings
from .arrays import PixelsRoute, TensorsRoute
from .base import Route
from .catalog import Catalog
from .images import ImagesRoute
from .recognition import Kind
from .samples import NativeSamplesRoute, PythonRoute
from .stream import StreamRoute


class RouteChoice(NamedTuple):
    """A route, the reason for it, and any change that would lead to a faster one."""

    route: type[Route]
    catalog: Catalog
    why: str
    faster: str = ""
    name: str = "python"  # or, if it is native, "images" or "arrays"

    @property
    def native_catalog(self) -> Catalog | None:
        return None if self.name == "python" else self.catalog


def choose_route(settings: Settings, catalog: Catalog | None = None) -> RouteChoice:
    """Returns the fastest route that applies. With `native=True`, raises unless it is native."""
    catalog = catalog or Catalog(settings.dataset, recognises=settings.native is not False)
    if settings.iterable:
        name = type(settings.dataset).__qualname__
        why = f"{name} is an iterable dataset, so its own __iter__ runs"
        choice = RouteChoice(StreamRoute, catalog, why)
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
        why = f"it goes sample by sample, since {obstacle[0]}"
        return RouteChoice(NativeSamplesRoute, catalog, why, obstacle[1], name)
    why = "the dataset and every step are known, so the kernel writes straight into the batch"
    faster = "" if has_files else "larger batches"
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
    try:
        formats = {inner.writer.format for inner in catalog.inner}
    except NotNative as obstacle:
        return str(obstacle), "known steps that end in tensors of one size make whole batches"
    if any(inner.kind is not Kind.FILES for inner in catalog.inner) and _concatenates(catalog):
        return "data in memory is concatenated", "join the arrays into one dataset"
    if len(formats) > 1:
        return "its parts make different tensors", "give them one size and dtype"
    return None
