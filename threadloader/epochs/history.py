"""What a loader carries from one epoch to the next."""

import copy
import sys
import warnings
import weakref
from typing import Any

from PIL import Image, ImageFile

from ..batches.delivery import Delivery, check_device
from ..cache.images import ImageCache
from ..engine.cores import automatic_workers
from ..engine.pacing import Pacer
from ..engine.statistics import Counters, Stats
from ..fetch.epoch_counters import Baseline
from ..fetch.explanation import explain
from ..fetch.route import Route
from ..settings import Settings
from .order import Order
from .outflow import Outflow
from .position import Position


class History:
    """A loader's epoch count, position and statistics, with the buffers and pacer it reuses."""

    def __init__(
        self, epochs_begun: int = 0, saved: Position | None = None, strict: bool | None = None
    ) -> None:
        self.epochs_begun = epochs_begun
        self.saved = saved  # where the next iter() resumes
        self.strict = strict  # as given to load_state_dict; None if no state has been loaded
        self.warned: set[str] = set()
        self.has_compared_seeds = False  # with the other ranks, if they share out one order
        self.epoch_was_set = False  # by the program or its framework, since the latest iter()
        self.stream_baseline: Baseline | None = None
        self.counters = Counters()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.cache = ImageCache()  # shared with the loaders that a framework makes from this one
        self.order: Order | None = None  # of the latest iter()
        self._before = epochs_begun, saved  # that iter()
        self.as_handed_on: History | None = None  # while a framework holds back the latest batch
        self.outflow: Outflow | None = None  # of a subclass with an __iter__ of its own
        self._delivery: Delivery | None = None
        self._delivery_arguments: object = None
        self._pacer: Pacer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a loader has no threads or buffers, and starts where the original would."""
        return History, (self.epochs_begun, copy.deepcopy(self.saved), self.strict)

    @property
    def position(self) -> Position | None:
        return self.saved or (self.order.checkpoint() if self.order else None)

    @property
    def is_read_ahead(self) -> bool:
        """Whether the position counts batches that a subclass has not handed on yet."""
        return bool(self.order and self.outflow and self.outflow.is_behind(self.order.thread))

    def restore(self, epochs_begun: int, position: Position | None) -> None:
        self.epochs_begun, self.saved, self.order = epochs_begun, position, None
        self.as_handed_on = None

    def undo_last_pass(self) -> None:
        self.restore(*self._before)

    def as_of_now(self) -> "History":
        """Returns a history that stays at this position. It is cheap enough for every batch."""
        position = self.position
        return History(self.epochs_begun, position and position.resumed_on(position.rank))

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    def begin(self, order: Order) -> None:
        self._before, self.epoch_was_set = (self.epochs_begun, self.saved), False
        self.epochs_begun, self.saved, self.order = order.position.epoch + 1, None, order
        self.as_handed_on = None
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
