"""How far a loader has come over its epochs: all that a saved state holds or restores."""

import copy
import warnings
from typing import Any, NamedTuple

from .order import Order
from .outflow import Outflow
from .position import Position


class SeedRanks(NamedTuple):
    """The ranks that go into the seeds of the order and of the samples' random draws."""

    order: int
    samples: int


class Progress:
    """A loader's count of epochs, and its position in the latest or the next one."""

    def __init__(
        self, epochs_begun: int = 0, saved: Position | None = None, strict: bool | None = None
    ) -> None:
        self.epochs_begun = epochs_begun
        self.saved = saved  # where the next iter() resumes
        self.strict = strict  # as given to load_state_dict; None if no state has been loaded
        self.starts_late = False  # the next epoch starts at its first next(), and not at iter()
        self.refitted = False  # the state that was loaded last counted its batches differently
        self.warned: set[str] = set()
        self.has_compared_seeds = False  # with the other ranks, if they share out one order
        self.epoch_was_set = False  # by the program or its framework, since the latest iter()
        self.order: Order | None = None  # of the latest iter()
        self._before = epochs_begun, saved  # that iter()
        self.as_handed_on: Progress | None = None  # while a framework holds back the latest batch
        self.outflow: Outflow | None = None  # of a subclass with an __iter__ of its own

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a loader has no threads or buffers, and starts where the original would."""
        flags = {"starts_late": self.starts_late, "refitted": self.refitted}
        return type(self), (self.epochs_begun, copy.deepcopy(self.saved), self.strict), flags

    @property
    def position(self) -> Position | None:
        return self.saved or (self.order.checkpoint() if self.order else None)

    @property
    def is_read_ahead(self) -> bool:
        """Whether the position counts batches that a subclass has not handed on yet."""
        return bool(self.order and self.outflow and self.outflow.is_behind(self.order.thread))

    def set_next_epoch(self, number: int, forward_only: bool = False) -> None:
        if not forward_only or number > self.epochs_begun:
            self.epochs_begun = number
        self.epoch_was_set = True

    def restore(self, epochs_begun: int, position: Position | None) -> None:
        self.epochs_begun, self.saved, self.order = epochs_begun, position, None
        self.as_handed_on = None

    def undo_last_pass(self) -> None:
        self.restore(*self._before)

    def as_of_now(self) -> "Progress":
        """Returns a copy that stays at this position. It is cheap enough for every batch."""
        position = self.position
        return Progress(self.epochs_begun, position and position.resumed_on(position.rank))

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    def begin(self, order: Order) -> None:
        self._before, self.epoch_was_set = (self.epochs_begun, self.saved), False
        self.epochs_begun, self.saved, self.order = order.position.epoch + 1, None, order
        self.as_handed_on = None
