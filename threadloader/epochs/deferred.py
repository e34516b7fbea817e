"""The first whole epoch of a resumed run."""

from collections.abc import Callable, Iterator
from typing import Any


class DeferredEpoch:
    """Begins at its first batch. A resumed framework calls iter() before it has set the sampler's
    epoch, and may drop the iterator unused."""

    def __init__(self, begin: Callable[[], Iterator[Any]], sampler: Any) -> None:
        self._begin, self._sampler = begin, sampler
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "DeferredEpoch":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._begin()
        try:
            return next(self._batches)
        finally:
            del self  # or a kept traceback would keep the threads

    def __len__(self) -> int:
        return len(self._sampler)
