"""`on_error="skip"`: logs the samples that were left out, and raises if too many are."""

import logging

from ..fetch.records import Failure, Loaded, name_sample
from ..order.position import rank_and_world_size
from .statistics import Skipped

MOST_IN_A_ROW = 100

_log = logging.getLogger("threadloader")


class SkipTracker:
    """Counts one epoch's skipped samples. `skipped` is the loader's, so each is logged once."""

    def __init__(self, skipped: dict[str, Skipped], resumed: bool) -> None:
        self._skipped = skipped
        self._distributed = rank_and_world_size()[1] > 1
        self._in_a_row = 0
        self._any_loaded = resumed
        self._last: Failure | None = None

    def record(self, loaded: Loaded) -> None:
        self._any_loaded |= loaded.size > 0
        expected = 0
        for failure in loaded.failures:
            self._log_once(failure)
            self._in_a_row = self._in_a_row + 1 if failure.offset == expected else 1
            expected = failure.offset + 1
            if self._in_a_row >= MOST_IN_A_ROW:
                self._give_up(f"{self._in_a_row} samples in a row failed to load")
        if expected < loaded.size + len(loaded.failures):
            self._in_a_row = 0
        if loaded.failures and not loaded.size and self._distributed:
            self._give_up(
                "every sample of a batch failed, and without it this rank would fall out of step"
            )

    def end_epoch(self) -> None:
        if self._last and not self._any_loaded:
            self._any_loaded = True  # once is enough
            self._give_up("every sample of the epoch failed to load")

    def _log_once(self, failure: Failure) -> None:
        self._last, name = failure, name_sample(failure.sample, failure.path)
        if name not in self._skipped:
            reason = f"{type(failure.error).__name__}: {failure.error}"
            self._skipped[name] = Skipped(failure.sample, failure.path, reason)
            _log.warning("Skipped %s: %s", name, reason)

    def _give_up(self, why: str) -> None:
        assert self._last is not None
        name, error = name_sample(self._last.sample, self._last.path), self._last.error
        raise RuntimeError(
            f'on_error="skip" gives up: {why}. The last was {name}: {error}'
        ) from error
