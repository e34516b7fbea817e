"""Patches for libraries that keep state for the whole process: OpenCV, SciPy, LMDB and Tk."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..patching import FunctionProxy, Loss, When, divert, patch, replace_everywhere
from .current import current
from .random_patches import HIDDEN_GENERATOR, ThreadRandomState
from .torch_patches import on_workers


@patch("cv2", When.WORKERS, ["setNumThreads"], loss=Loss.SPEED)
def _divert_thread_count(cv2: Any) -> None:
    """On a worker it does nothing, since OpenCV has one count for the whole process."""
    cv2.setNumThreads = FunctionProxy(cv2.setNumThreads, on_workers(lambda nthreads: None), "cv2")


@patch(
    "scipy.stats",
    When.DRAWS | When.WORKERS,
    ["norm._random_state"],
    without="workers would share one generator",
)
def _route_distributions(stats: Any) -> None:
    """This and the other distributions hold numpy's hidden generator."""
    proxy = ThreadRandomState()
    for distribution in list(vars(stats).values()):
        names = getattr(distribution, "__dict__", None)
        if isinstance(names, dict) and names.get("_random_state") is HIDDEN_GENERATOR:
            names["_random_state"] = proxy


class _SharedEnvironment:
    """One worker's handle on an LMDB environment, which closes when the last handle is gone."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that isinstance() holds
        return type(self._environment)

    def __getattr__(self, name: str) -> Any:
        if self._environment is None:
            raise sys.modules["lmdb"].Error("Attempt to operate on closed/deleted/dropped object.")
        return getattr(self._environment, name)

    def close(self) -> None:
        with _lmdb_lock:
            self._environment = None

    __del__ = close

    def __enter__(self) -> "_SharedEnvironment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_lmdb_lock = threading.RLock()
_environments: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


@patch(
    "lmdb",
    When.WORKERS,
    ["Environment", "open"],
    loss=Loss.FEATURE,
    without="a second worker cannot open a path",
)
def _share_environments(lmdb: Any) -> None:
    """LMDB opens a path once in a process, so workers and the loop share one environment for it."""
    original = lmdb.Environment

    def open_shared(path: Any, *args: Any, **kwargs: Any) -> _SharedEnvironment:
        with _lmdb_lock:
            place = os.path.realpath(path)
            environment = _environments.get(place)
            try:
                environment.path()  # type: ignore[union-attr]
            except (AttributeError, lmdb.Error):  # there is none, or it has been closed
                environment = _environments[place] = original(path, *args, **kwargs)
            return _SharedEnvironment(environment)

    class Opener(FunctionProxy):
        def __instancecheck__(self, instance: Any) -> bool:
            return isinstance(instance, original)

        def __mro_entries__(self, bases: Any) -> tuple[type]:
            return (original,)

    def choose() -> Any:
        return open_shared if current.worker_info is not None else open_outside

    def open_outside(path: Any, *args: Any, **kwargs: Any) -> Any:
        with _lmdb_lock:
            if (place := os.path.realpath(path)) in _environments:  # workers have it open
                with suppress(lmdb.Error):
                    _environments[place].path()
                    return open_shared(path)
            environment = _environments[place] = original(path, *args, **kwargs)
            return environment

    replace_everywhere([(original, Opener(original, choose, "lmdb"))])


_for_main_thread: list[Callable[[], object]] = []


@patch("tkinter", When.WORKERS, ["Tk", "Variable", "Image"], without="Tcl could abort the process")
def _defer_finalisers(tkinter: Any) -> None:
    """Their finalisers run on the main thread, also when a worker collects the loop's garbage."""

    def defer(kind: Any) -> None:
        finalise = vars(kind).get("__del__", lambda self: None)

        def __del__(self: Any) -> None:
            if current.ticket is None:
                finalise(self)
            else:
                _for_main_thread.append(partial(finalise, self))

        kind.__del__ = __del__

    for kind in (tkinter.Tk, tkinter.Variable, tkinter.Image):
        defer(kind)


def run_deferred_finalisers() -> None:
    while _for_main_thread and threading.current_thread() is threading.main_thread():
        with suppress(Exception):
            _for_main_thread.pop()()


@patch(
    "importlib.metadata",
    When.WORKERS,
    ["EntryPoint.load"],
    without="workers would share a plug-in's variables",
)
def _divert_entry_points(metadata: Any) -> None:
    """A plug-in that a worker loads is code like any other that it reaches."""

    def load_as_worker(entry: Any) -> Any:
        return current.program.substitutes.imports.run(partial(load, entry))

    load = divert(metadata.EntryPoint.load, lambda: current.program and load_as_worker)


@patch(
    "unittest.mock",
    When.WORKERS,
    ["_patch.__enter__", "_patch_dict.__enter__"],
    without="a sample's mock would reach the other workers",
)
def _mock_in_turns(mock: Any) -> None:
    """`mock.patch` changes a library for the whole process, so workers then take turns."""

    def in_turns(function: Any) -> None:
        def enter(patch: Any) -> Any:
            current.ticket.take_turns("a sample uses mock.patch. Patch before the loader starts")
            return original(patch)

        original = divert(function, lambda: current.ticket and enter)

    in_turns(mock._patch.__enter__)
    in_turns(mock._patch_dict.__enter__)
