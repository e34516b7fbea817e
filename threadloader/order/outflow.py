"""Notices a subclass whose `__iter__` takes batches before it hands them on."""

import threading
from collections.abc import Callable, Iterator
from typing import Any


class Outflow:
    """Compares the batches that a subclass has handed on in one pass with those it has taken."""

    def __init__(self, count: Callable[[], int]) -> None:
        """`count` returns how many batches the loader has delivered in all."""
        self._count, self._start = count, count()
        self._handed_on, self._began_ahead, self._thread = 0, False, threading.get_ident()
        self.has_ended = False

    def count(self) -> None:
        self._handed_on, self._thread = self._handed_on + 1, threading.get_ident()
        self._began_ahead |= self._handed_on == 1 and self._taken() > 1

    def is_behind(self, taking_thread: int) -> bool:
        """Whether it holds batches back. One that only leaves some out starts level with ours."""
        reads_ahead = self._began_ahead or taking_thread != self._thread
        return reads_ahead and not self.has_ended and self._handed_on != self._taken()

    def _taken(self) -> int:
        return self._count() - self._start


class CountedIterator(Iterator[Any]):
    """A subclass's iterator, which reports to an Outflow."""

    def __init__(self, batches: Any, outflow: Outflow) -> None:
        self._batches, self._outflow = batches, outflow

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
            self._outflow.count()
            return batch
        except StopIteration:
            self._outflow.has_ended = True
            raise
        finally:
            del self  # or a kept traceback would keep the threads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)
