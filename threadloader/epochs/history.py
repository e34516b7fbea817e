"""What a loader carries from one epoch to the next."""

import copy
import weakref
from typing import Any

from ..batches.delivery import Delivery, check_device
from ..engine.pacing import Pace, Pacer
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

    def pacer_for(self, loader: Any, paced: bool) -> Pacer | None:
        window = paced and loader.num_workers * loader.prefetch_factor
        if not window:
            self._pacer = None
            return None
        if self._pacer is None or self._pacer[0] != window:
            self._pacer = window, Pacer(window)
        self._pacer[1].unsettle()
        return self._pacer[1]

    @property
    def pace(self) -> Pace:
        return self._pacer[1].pace if self._pacer else Pace.ALL

    @property
    def chosen_pace(self) -> Pace:
        return self._pacer[1].chosen if self._pacer else Pace.ALL

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        if self._delivery:
            self._delivery[1].close()
