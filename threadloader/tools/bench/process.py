"""A fresh interpreter to measure in, so that no loader is charged for another's memory."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path


@contextlib.contextmanager
def own_process(packages: Path | None = None) -> Iterator[Executor]:
    """An executor with one new process, which imports from `packages` before anywhere else."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=_prepare) as process:
        # The first task starts the process, which copies sys.path before it imports anything.
        search_path = sys.path[:]
        if packages is not None:
            sys.path.insert(0, str(packages))
        try:
            process.submit(int)
        finally:
            sys.path[:] = search_path
        yield process


def _prepare() -> None:
    # A spawned process would spawn torch's workers too, where a user's script forks them.
    multiprocessing.set_start_method(None, force=True)
    # Ctrl-C is for the parent, which then shuts this process down in order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # An executor's process would wait for work for ever after its parent was killed.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
