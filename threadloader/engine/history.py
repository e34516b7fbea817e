"""What a loader carries from one epoch to the next."""

import copy
import math
import sys
import warnings
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image, ImageFile

from ..batches.delivery import Delivery, check_device
from ..cache.images import ImageCache
from ..fetch.epoch_counters import Baseline
from ..fetch.explanation import explain
from ..fetch.route import Route
from ..images.rows import Layout
from ..order.order import Order
from ..order.progress import Progress, SeedRanks
from ..settings import Settings
from .cores import automatic_workers
from .pacing import Pacer
from .statistics import Counters, Stats

LOOK_SECONDS = 3.0


class History(Progress):
    """A loader's progress, with its statistics and the buffers, cache and pacer that it reuses."""

    def __init__(self, *progress: Any) -> None:
        super().__init__(*progress)
        self.stream_baseline: Baseline | None = None
        self.counters = Counters()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.cache = ImageCache()  # shared with the loaders that a framework makes from this one
        self.layout: Layout = {}  # so that a later epoch's first batches need no copy
        self._delivery: Delivery | None = None
        self._delivery_arguments: object = None
        self._pacer: Pacer | None = None
        self._next_look = LOOK_SECONDS

    def begin(self, order: Order) -> None:
        super().begin(order)
        self.counters.images.clear()

    def delivery_for(self, settings: Settings, pin: bool) -> Delivery:
        arguments = settings.device, pin, settings.memory_format
        if self._delivery is None or self._delivery_arguments != arguments:
            self._delivery = Delivery(check_device(settings.device), pin, settings.memory_format)
            self._delivery_arguments = arguments
        return self._delivery

    def cache_for(self, settings: Settings, route: Route) -> ImageCache | None:
        self.cache.resize(settings.cache or 0)
        if not settings.cache:
            return None
        heads = route.makes_whole_batches and {each.plan.head for each in route.known if each.runs}
        limits = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        self.cache.begin_epoch(settings.dataset_length, (heads, limits))
        return self.cache

    def pacer_for(self, window: int) -> Pacer | None:
        """Reuses the last epoch's pacer if it fits. None if workers cannot contend for the GIL."""
        if not (window and getattr(sys, "_is_gil_enabled", lambda: True)()):
            self._pacer = None
        elif self._pacer is None or self._pacer.window != window:
            self._pacer = Pacer(window)
        return self._pacer

    def watch_the_gil(self, workers: int) -> None:
        """Warns once if it holds the loop up. It looks every few seconds."""
        if self._pacer and self.counters.seconds > self._next_look:
            cost = self.counters.loss_to_the_gil(workers, self._pacer.has_won, automatic_workers())
            self._next_look = math.inf if cost else self.counters.seconds + LOOK_SECONDS
            if cost:
                warnings.warn(cost, stacklevel=4)

    def explain(self, settings: Settings) -> str:
        return explain(settings, self.counters.images, self.cache, self.counters.turns)

    def stats(self, settings: Settings) -> Stats:
        workers = settings.num_workers
        on_demand = bool(self._pacer and self._pacer.has_won)
        return self.counters.summarise(workers, on_demand, automatic_workers(), self.cache.used)

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        if self._delivery:
            self._delivery.close()
        self.cache.clear()


@dataclass
class EpochControl:
    """A loader's history, with what Accelerate sets for each loader that shares it."""

    history: History = field(default_factory=History)
    seed_ranks: SeedRanks | None = None  # None: the sampler's rank
    batches_to_skip: int = 0  # left out at the start of each epoch; the rest keep their numbers

    def __copy__(self) -> "EpochControl":
        return replace(self, history=copy.copy(self.history))
