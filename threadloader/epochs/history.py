"""What a loader carries from one epoch to the next."""

import copy
import weakref
from typing import Any

from ..batches.delivery import Delivery, check_device
from ..engine.pacing import Pacer
from ..engine.statistics import Tally
from .order import Order
from .position import Position


class History:
    def __init__(self, epochs_begun: int = 0, saved: Position | None = None) -> None:
        self.epochs_begun = epochs_begun
        self.tally = Tally()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.saved = saved  # where the next iter() goes on
        self._order: Order | None = None  # of the latest iter()
        self._delivery: tuple[Any, Delivery] | None = None
        self._pacer: tuple[Any, Pacer] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a loader has no threads or buffers, and starts where the original would."""
        return History, (self.epochs_begun, copy.deepcopy(self.saved))

    @property
    def position(self) -> Position | None:
        return self.saved or (self._order.saved() if self._order else None)

    def restore(self, epochs_begun: int, position: Position | None) -> None:
        self.epochs_begun, self.saved, self._order = epochs_begun, position, None

    def begin(self, order: Order) -> None:
        self.epochs_begun, self.saved, self._order = order.position.epoch + 1, None, order

    def delivery_for(self, loader: Any, pin: bool) -> Delivery:
        wanted = loader.device, pin, loader.memory_format
        if self._delivery is None or self._delivery[0] != wanted:
            self._delivery = (
                wanted,
                Delivery(check_device(loader.device), pin, loader.memory_format),
            )
        return self._delivery[1]

    def pacer_for(self, workers: int, window: int) -> Pacer | None:
        """None without a window. What the last epoch found out still holds."""
        if not window:
            self._pacer = None
            return None
        if self._pacer is None or self._pacer[0] != (workers, window):
            self._pacer = (workers, window), Pacer(workers, window)
        self._pacer[1].unsettle()
        return self._pacer[1]

    def chosen_pace(self, workers: int) -> int:
        pacer = self._pacer[1] if self._pacer else None
        return pacer.chosen if pacer and pacer.chosen < pacer.workers else workers

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        if self._delivery:
            self._delivery[1].close()
