"""Pauses the workers between samples while any thread forks.

A child inherits every lock as it is, without the thread that would release it. So a fork in the
middle of a worker's import, or of any other locked section, can hang the child for good.
"""

import logging
import os
import sys
import threading
import traceback
from time import monotonic

from .patching import once

_WAIT_SECONDS = 2.0
_WAIT_FOR_IMPORT_SECONDS = 30.0  # an import holds its lock throughout, and does end

_log = logging.getLogger("threadloader")


class _Gate:
    """Tracks the workers that are inside a sample, and holds them back during a fork."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.forks = 0  # under way. While there is none, passing the gate takes no lock.
        self._changed = threading.Condition()
        self._busy: dict[int, object] = {}  # threads in a sample, each with a token for its task
        self._stuck: set[object] = set()  # the tasks that an earlier fork gave up waiting for
        self._forking: set[int] = set()

    def __enter__(self) -> None:
        """Marks the calling worker as busy, once no fork is under way."""
        ident = threading.get_ident()
        self._busy[ident] = object()
        while self.forks:
            with self._changed:
                del self._busy[ident]
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self.forks)
                self._busy[ident] = object()

    def __exit__(self, *exception: object) -> None:
        self._busy.pop(threading.get_ident(), None)
        if self.forks:
            with self._changed:
                self._changed.notify_all()

    def pause(self) -> None:
        """Lets a waiting fork go ahead. A busy worker calls it between two samples."""
        if threading.get_ident() in self._busy:
            self.__enter__()

    def before_fork(self) -> None:
        start = monotonic()
        with self._changed:
            self._forking.add(threading.get_ident())
            self.forks = len(self._forking)
            self._changed.notify_all()
            while not self._changed.wait_for(lambda: not self._awaited(), 0.1):
                late = self._awaited()
                limit = _WAIT_FOR_IMPORT_SECONDS if any(map(_is_importing, late)) else _WAIT_SECONDS
                if monotonic() - start > limit:
                    self._stuck = set(self._busy.copy().values())
                    _log.warning(
                        "Forking while %d DataLoader worker(s) are still inside a sample. If one "
                        "holds a lock that the child needs, the child will hang.",
                        len(late),
                    )
                    return

    def after_fork(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self.forks = len(self._forking)
            self._changed.notify_all()

    def _awaited(self) -> list[int]:
        busy = self._busy.copy().items()
        return [
            ident for ident, task in busy if ident not in self._forking and task not in self._stuck
        ]


def _is_importing(ident: int) -> bool:
    frame = sys._current_frames().get(ident)
    stack = traceback.walk_stack(frame) if frame else ()
    return any(each.f_code.co_name == "_find_and_load" for each, _ in stack)


# A worker runs each task inside `with fork_gate:`, and calls `pause()` if it sees `forks`.
fork_gate = _Gate()


@once
def register_fork_hooks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=fork_gate.before_fork,
            after_in_parent=fork_gate.after_fork,
            after_in_child=fork_gate.reset,
        )
