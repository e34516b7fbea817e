"""Signals on a worker. Python handles them on the main thread alone."""

import signal
from typing import Any

from ..patching import When, divert, patch
from .current import current

# A worker process gets these from outside, and never for the sake of a sample.
_FROM_OUTSIDE = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGPIPE", "SIGCHLD", "SIGWINCH")


def refuse_timer(call: str) -> None:
    current.program.refuse(
        f"A sample calls {call}, but workers are threads, which no signal can interrupt. Remove "
        "the call. The loader's timeout= bounds a slow sample."
    )


def _set_handler(signalnum: int, handler: Any) -> Any:
    name = signal.Signals(signalnum).name
    if callable(handler) and name not in _FROM_OUTSIDE and not name.startswith("SIGUSR"):
        refuse_timer(f"signal.signal({name})")
    return signal.getsignal(signalnum)


@patch("signal", When.WORKERS, ["signal"], without="setting a handler would raise")
def _divert_handlers(_: Any) -> None:
    """Python handles signals on the main thread alone. A worker's handler for one from outside is
    accepted and never run, and one for a timer is an error."""
    divert(signal.signal, lambda: None if current.program is None else _set_handler)
