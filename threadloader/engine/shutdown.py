"""Ends threads promptly, above all at interpreter exit.

Workers are daemon threads, so that a stuck one cannot hang the exit. But a daemon thread that
comes back from torch during finalisation aborts the process, so they are ended before that.
"""

import ctypes
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

from ..isolation.gate import Interrupted

_GRACE_SECONDS = 0.6
_LAST_MOMENT_SECONDS = 0.05
_CAN_PARK = sys.platform == "linux"
_EXIT_GRACE_SECONDS = 0.25 if _CAN_PARK else _GRACE_SECONDS  # a parked thread does no harm


def join(threads: Iterable[threading.Thread], seconds: float = _GRACE_SECONDS) -> None:
    """Waits briefly. A thread in a slow sample ends by itself after that sample."""
    others = [thread for thread in threads if thread is not threading.current_thread()]
    # Twice, since one that collects its garbage keeps the GIL past the first deadline.
    for span in () if sys.is_finalizing() else (seconds, _LAST_MOMENT_SECONDS):
        deadline = monotonic() + span
        for thread in others:
            thread.join(max(deadline - monotonic(), 0))


def end_at_exit(threads: set[threading.Thread], busy: set[threading.Thread]) -> None:
    """Interrupts the `busy` threads of stopped pools, and waits briefly for all."""
    for thread in busy:
        ident = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Interrupted))
    with suppress(KeyboardInterrupt):
        join(threads | busy, _EXIT_GRACE_SECONDS)
    helpers = (each for each in threading.enumerate() if hasattr(each, "started_by_worker"))
    if any(thread.is_alive() for thread in (*busy, *helpers)):
        _park_instead_of_aborting()


def _park_instead_of_aborting() -> None:
    """Protects the exit from a thread that is in a long native call, beyond any exception.

    Should it return during finalisation, Python before 3.14 unwinds it through torch's C++ frames,
    which calls std::terminate. With `pause` as that handler it sleeps until the process is gone.
    """
    if _CAN_PARK and sys.version_info < (3, 14):
        with suppress(OSError, AttributeError):
            set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
            set_terminate(ctypes.CDLL(None).pause)
