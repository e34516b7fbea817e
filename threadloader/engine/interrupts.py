"""Shields a step from Ctrl-C."""

import _thread
import threading
from collections.abc import Callable
from queue import SimpleQueue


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
