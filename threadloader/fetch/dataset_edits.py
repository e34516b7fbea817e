"""Keeps a native route true to a dataset that the loop or worker_init_fn edits.

Without workers that is the dataset itself, as it is at each batch. Workers that run the user's code
read their own copies, which that code may edit. Any others share a snapshot from their start.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from ..batches.delivery import Delivery
from ..images.recognise import known_name
from ..isolation.snapshot import Snapshot
from .base import Route, Work
from .catalog import Catalog
from .choice import RouteChoice, choose_route
from .records import Epoch, Loaded, Request
from .samples import NativeSamplesRoute
from .tables import freeze
from .worker import Worker, part


class Frozen(NamedTuple):
    """The route as workers found it at their start, with the snapshot behind it if it has one."""

    choice: RouteChoice
    snapshot: Snapshot | None = None


def make_route(frozen: Frozen, epoch: Epoch) -> tuple[Route, Frozen]:
    """Builds the chosen route, so that it sees edits to the dataset when torch's loader would."""
    choice, settings = frozen.choice, epoch.settings
    route = choice.route(epoch, choice.catalog)
    route.prepare_cache()
    if not choice.native_catalog:
        return route, frozen
    if not settings.threaded:
        return LiveRoute(route, choice.catalog), frozen
    if route.runs_user_code:
        return OwnCopyRoute(route), frozen
    if settings.isolation == "none" or frozen.snapshot:
        return route, frozen
    dataset, snapshot = freeze(settings.dataset, deep=settings.isolation == "deep")
    catalog = Catalog(dataset, like=choice.catalog)
    return choice.route(epoch, catalog), Frozen(choice._replace(catalog=catalog), snapshot)


class _Wrapper(Route):
    def __init__(self, route: Route) -> None:
        super().__init__(route.epoch, route.catalog)
        self._first = route
        self.runs_user_code, self.may_hold_gil = route.runs_user_code, route.may_hold_gil


class LiveRoute(_Wrapper):
    """Makes the route anew whenever the dataset or its transform has been edited."""

    def __init__(self, route: Route, catalog: Catalog) -> None:
        super().__init__(route)
        self.catalog, self._attributes = catalog, _Attributes(catalog)
        self._route = route if catalog is route.catalog else None

    def work(self, request: Request, delivery: Delivery | None = None) -> Work:
        if self.settings.batched and isinstance(request.indices, Iterator):  # it is read twice
            request = request._replace(indices=list(request.indices))
        route = self._route_for(request.indices if self.settings.batched else [request.indices])
        if delivery is None:
            return route.work(request)
        try:
            route.epoch = self.epoch._replace(delivery=delivery)
            return route.work(request)
        finally:
            route.epoch = self.epoch  # or it would keep the batch's memory

    def _route_for(self, indices: Any) -> Route:
        """Makes a route of the same kind if that still applies, or else one that loads anything."""
        if self._attributes.have_changed():
            self.catalog = Catalog(self.catalog.dataset, lazy=self.settings.threaded)
            self._attributes, self._route = _Attributes(self.catalog), None
        known = len(self.catalog.inner)
        self.catalog.open_parts(indices)
        if self._route is None or len(self.catalog.inner) > known:
            self._attributes.extend(self.catalog)
            settings, kind = replace(self.settings, native=None), type(self._first)
            kind = (
                kind if choose_route(settings, self.catalog).route is kind else NativeSamplesRoute
            )
            self._route = kind(self.epoch, self.catalog)
        return self._route


class OwnCopyRoute(_Wrapper):
    """Has each batch planned and made by the worker that torch would use, from its own copy."""

    def open(self, worker: Worker) -> LiveRoute:
        return LiveRoute(self._first, Catalog(worker.dataset, lazy=True))

    def work(self, request: Request) -> Work:
        delivery = self.epoch.delivery.for_one_batch()
        return Work([part(self._load, request, delivery, worker=request.worker)])

    def _load(self, worker: Worker, own: LiveRoute, request: Request, delivery: Delivery) -> Loaded:
        worker.activity = lambda: "looking up its samples"
        work = own.work(request, delivery)
        return work.finish([each.run(worker) for each in work.parts])


class _Attributes:
    """A snapshot of the attributes that a route reads once, for a quick check of changes."""

    def __init__(self, catalog: Catalog) -> None:
        self._views: dict[int, Any] = {}  # of the values in each object, list and dict
        self._arrays: list[Any] = []
        self.extend(catalog)

    def extend(self, catalog: Catalog) -> None:
        """Also covers the parts that the catalog has gained."""
        for each in catalog.wrappers:
            self._views[id(each)] = vars(each).values()
            if type(each) is ConcatDataset and type(each.datasets) is list:  # not one on demand
                self._views |= {id(held): held for held in (each.datasets, each.cumulative_sizes)}
        for inner in catalog.recognised():
            self._views[id(inner.dataset)] = vars(inner.dataset).values()
            self._add_setting(getattr(inner.dataset, "transform", None))
        self._values = [*chain(*self._views.values())]  # kept, so that no id is used again
        self._state = self._read()

    def have_changed(self) -> bool:
        return self._read() != self._state

    def _read(self) -> list[Any]:
        return [*map(id, chain(*self._views.values())), *(a.tolist() for a in self._arrays)]

    def _add_setting(self, value: Any) -> None:
        if id(value) in self._views:
            return
        parts: Any = ()
        if isinstance(value, torch.Tensor | np.ndarray):
            self._arrays.append(value)
        elif isinstance(value, list | tuple | dict):
            parts = self._views[id(value)] = value.values() if isinstance(value, dict) else value
        elif callable(value):
            names = vars(value) if known_name(value) else {}
            self._views[id(value)] = names.values()
            parts = [held for name, held in names.items() if name[0] != "_" or name == "_modules"]
        for each in parts:
            self._add_setting(each)
