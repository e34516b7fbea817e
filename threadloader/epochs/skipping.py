"""`on_error="skip"`: records the samples that were left out, and knows when enough is enough."""

import logging

from ..engine.statistics import Skipped
from ..routes.base import Failure, Loaded, name_sample

MOST_IN_A_ROW = 100

_log = logging.getLogger("threadloader")


class Skipper:
    """One per epoch. `record` is the loader's, so that a sample is logged once in a whole run."""

    def __init__(self, record: dict[str, Skipped], distributed: bool, resumed: bool) -> None:
        self._record = record
        self._distributed = distributed
        self._in_a_row = 0
        self._any_loaded = resumed
        self._last: Failure | None = None

    def review(self, loaded: Loaded) -> None:
        self._any_loaded |= loaded.size > 0
        expected = 0
        for failure in loaded.failures:
            self._note(failure)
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

    def _note(self, failure: Failure) -> None:
        self._last, name = failure, name_sample(failure.sample, failure.path)
        if name not in self._record:
            reason = f"{type(failure.error).__name__}: {failure.error}"
            self._record[name] = Skipped(failure.sample, failure.path, reason)
            _log.warning("Skipped %s: %s", name, reason)

    def _give_up(self, why: str) -> None:
        assert self._last is not None
        name, error = name_sample(self._last.sample, self._last.path), self._last.error
        raise RuntimeError(
            f'on_error="skip" gives up: {why}. The last was {name}: {error}'
        ) from error
