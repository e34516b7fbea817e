"""Makes the threads that a worker starts inherit its variables, info and random generators."""

import inspect
import threading
from functools import partial
from typing import Any

from ..patching import When, divert, patch
from .current import current


@patch("threading", When.WORKERS, ["Thread.start"], without="it would use the loop's state")
def _divert_thread_start(_: Any) -> None:
    """A thread that a worker starts inherits its variables, info and generators."""
    start: Any = inspect.unwrap(threading.Thread.start)

    def start_as_helper(thread: Any) -> None:
        assert current.helpers is not None
        names = ("worker_info", "helpers", "overrides", "program", "ticket")
        inherited = {name: getattr(current, name) for name in names}
        thread.run = partial(_run, thread, thread.run, inherited, current.streams)
        thread.started_by_worker = True  # for engine/shutdown.py
        start.__wrapped__(thread)

    if not start.__closure__:  # or another library has replaced it
        divert(start, lambda: None if current.helpers is None else start_as_helper)


def _run(thread: Any, run: Any, inherited: dict[str, Any], streams: Any) -> None:
    del thread.run
    own, helpers = vars(current), inherited["helpers"]
    own.update(inherited)
    inherited.clear()
    helpers[id(own)] = own
    try:
        with streams.active():
            run()
    finally:
        helpers.pop(id(own), None)


def detach(helpers: dict[int, dict[str, Any]]) -> None:
    """Turns the threads that outlive their worker, such as an I/O loop, into ordinary threads."""
    for own in list(helpers.values()):
        own.clear()
