"""Chooses how to load a dataset as it is now, and says why. Every route gives the same batches."""

from dataclasses import dataclass, replace

from torch.utils.data import ConcatDataset

from ..batches.staging import is_plain_stack
from ..images.planning import Fidelity
from ..isolation.snapshot import Snapshot
from ..settings import Settings
from .catalog import Catalog
from .freezing import freeze, takes_live_edits
from .recognition import Kind, Known


@dataclass(frozen=True)
class Route:
    catalog: Catalog
    why: str
    faster: str = ""  # a change that would lead to a faster one
    name: str = "python"  # or "images" or "arrays", for a dataset that is recognised
    known: tuple[Known, ...] = ()  # its inner datasets, if they are
    makes_whole_batches: bool = False
    defers_images: bool = False
    is_frozen: bool = False  # whether all workers share the catalog's dataset, and run no user code
    snapshot: Snapshot | None = None  # of what is too large to have been copied for that

    def for_workers(self, settings: Settings) -> "Route":
        """Spares the workers their copies of the program, if they would run none of its code."""
        has_code = not is_plain_stack(settings.collate_fn) or settings.worker_init_fn is not None
        has_code |= any(known.target_transform is not None for known in self.known)
        if has_code or not (self.makes_whole_batches and settings.threaded):
            return self
        if takes_live_edits(settings.dataset):
            return self
        if settings.isolation == "none":
            return replace(self, is_frozen=True)
        dataset, snapshot = freeze(settings.dataset, deep=settings.isolation == "deep")
        catalog = Catalog(dataset, self.catalog.fidelity)
        known = (*catalog.all_known(),)  # now, since the loop may edit their transforms
        return replace(self, catalog=catalog, known=known, is_frozen=True, snapshot=snapshot)


def choose_route(settings: Settings) -> Route:
    """Returns the fastest route. With `native=True`, raises unless the dataset is recognised."""
    is_stacked = settings.batched and is_plain_stack(settings.collate_fn)
    catalog = Catalog(settings.dataset, Fidelity.VALUES if is_stacked else Fidelity.STRIDES)
    if settings.iterable:
        name = type(settings.dataset).__qualname__
        route = Route(catalog, f"{name} is an iterable dataset, so its own __iter__ runs")
    elif settings.native is False:
        route = Route(catalog, "native=False was passed", "leave it out")
    else:
        known = (*catalog.all_known(),)
        if any(each.runs for each in known):
            route = _for_images(settings, catalog, known)
        else:
            route = _for_other_data(catalog, known, is_stacked)
    if settings.native and route.name == "python":
        raise ValueError(f"native=True, but {route.why}")
    return replace(route, defers_images=settings.defers_images or route.name != "python")


def _for_other_data(catalog: Catalog, known: tuple[Known, ...], is_stacked: bool) -> Route:
    for each in known:
        if each.kind is Kind.UNKNOWN:
            return Route(catalog, each.obstacle, each.advice)
    if is_stacked and not _concatenates(catalog):
        why = "a TensorDataset: one gather per tensor makes a batch"
        return Route(catalog, why, "larger batches", "arrays", known, makes_whole_batches=True)
    why = (
        "a custom collate_fn, batch_size=None or a ConcatDataset needs the rows of the "
        "TensorDataset one by one"
    )
    return Route(catalog, why, "use one TensorDataset, a batch size and the default collate_fn")


def _for_images(settings: Settings, catalog: Catalog, known: tuple[Known, ...]) -> Route:
    has_files = any(each.kind is Kind.FILES for each in known)
    name = "images" if has_files else "arrays"
    obstacle = (
        obstacle_among(known) if settings.batched else ("batch_size is None", "give a batch size")
    )
    if obstacle:
        return Route(
            catalog, f"it goes sample by sample, since {obstacle[0]}", obstacle[1], name, known
        )
    why = "the dataset and every step are known, so the kernel writes straight into the batch"
    faster = "" if has_files else "larger batches"
    if not is_plain_stack(settings.collate_fn):
        faster = "the default collate_fn spares a copy; mix or reshape the batch in the loop"
    return Route(catalog, why, faster, name, known, makes_whole_batches=True)


def _concatenates(catalog: Catalog) -> bool:
    return type(catalog.inside_subsets[0]) is ConcatDataset


def obstacle_among(known: tuple[Known, ...]) -> tuple[str, str] | None:
    """Why the kernel cannot write these datasets' images into one batch, and what would let it."""
    for each in known:
        if each.obstacle or not each.runs:
            return each.obstacle or "it holds a TensorDataset", each.advice
    if len({(each.format, each.plan.table.channels_last) for each in known}) > 1:  # type: ignore[union-attr]
        return "its inner datasets make different tensors", "give them one size and dtype"
    return None
