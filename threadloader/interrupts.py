"""Shields steps and locks from Ctrl-C."""

import _thread
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_CLock: Any = type(threading.RLock())


class _ReleasingLock(_CLock):
    """Python 3.14 can deliver Ctrl-C between the `__enter__` of a lock in C and the `with` block,
    and the lock then stays held. It delivers none after an `__enter__` in Python."""

    def __enter__(self) -> None:
        depth = self._recursion_count()
        try:
            self.acquire()
        except BaseException:
            if self._recursion_count() > depth:
                self.release()
            raise


# A reentrant lock that a `with` statement releases whenever Ctrl-C comes.
SafeLock: Any = _ReleasingLock if sys.version_info >= (3, 14) else _CLock


def run_uninterrupted(function: Callable[[], None]) -> None:
    """Runs `function` to its end or not at all, even if a signal's handler raises meanwhile.

    Handlers run on the main thread alone, and starting a bare thread is a single call.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return function()
    outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def run() -> None:
        try:
            function()
        except BaseException as error:
            outcome.put(error)
        else:
            outcome.put(None)

    _thread.start_new_thread(run, ())
    if error := outcome.get():
        raise error
