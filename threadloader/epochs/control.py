"""What a training framework may change about a loader's epochs."""

import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .history import History


class SeedRanks(NamedTuple):
    """The ranks that go into the seeds of the order and of the samples' random draws."""

    order: int
    samples: int


@dataclass
class EpochControl:
    """A loader's history, with the overrides that Lightning and Accelerate need."""

    history: History = field(default_factory=History)
    seed_ranks: SeedRanks | None = None  # None: the sampler's rank
    batches_to_skip: int = 0  # left out at the start of each epoch; the rest keep their numbers
    starts_late: bool = False  # the next epoch starts at its first next(), and not at iter()
    refitted: bool = False  # the state that was loaded last counted its batches differently

    def set_next_epoch(self, number: int, forward_only: bool = False) -> None:
        if not forward_only or number > self.history.epochs_begun:
            self.history.epochs_begun = number
        self.history.epoch_was_set = True

    def __copy__(self) -> "EpochControl":
        return replace(self, history=copy.copy(self.history))
