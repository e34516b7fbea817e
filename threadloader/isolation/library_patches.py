"""Patches for libraries that keep state for the whole process: OpenCV, SciPy, LMDB and Tk."""

import importlib.metadata
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from .current import current
from .patching import FunctionProxy, divert, once, patch_lock, replace_everywhere
from .random_patches import HIDDEN_GENERATOR, ThreadRandomState, disable_accelerator_seeding
from .torch_patches import on_workers
from .transformers_patches import patch_masking_collator


def patch_libraries() -> None:
    """Patches those of the libraries that are in use by now."""
    _patch_lmdb()
    _patch_tkinter()
    _patch_entry_points()
    with patch_lock:
        disable_accelerator_seeding()
    for module, patch in _PATCHES.items():
        if module in sys.modules:
            patch()


@once
def _patch_opencv() -> None:
    """Makes cv2.setNumThreads do nothing on a worker, where it would affect the whole program."""
    cv2: Any = sys.modules["cv2"]
    cv2.setNumThreads = FunctionProxy(cv2.setNumThreads, on_workers(lambda nthreads: None), "cv2")


@once
def _patch_scipy() -> None:
    proxy = ThreadRandomState()
    for distribution in list(vars(sys.modules["scipy.stats"]).values()):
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


@once
def _patch_lmdb() -> None:
    """Makes workers share one environment for each path, which LMDB opens once in a process."""
    if "lmdb" not in sys.modules and not find_spec("lmdb"):
        return
    try:
        lmdb: Any = importlib.import_module("lmdb")  # now, since datasets often import it late
        original = lmdb.Environment
    except Exception:  # a broken installation is no concern of a program that does not use it
        return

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


@once
def _patch_tkinter() -> None:
    """Tcl aborts if an interpreter ends on another thread, as it does when a worker happens to
    collect the loop's garbage. So its finalisers are left to the loop."""
    try:
        import tkinter  # now, since matplotlib imports it only at its first figure
    except ImportError:
        return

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


@once
def _patch_entry_points() -> None:
    """A plug-in that a worker loads is code like any other that it reaches."""

    def load_as_worker(entry: Any) -> Any:
        return current.program.substitutes.imports.run(partial(load, entry))

    entry_point = importlib.metadata.EntryPoint
    load = divert(entry_point.load, lambda: current.program and load_as_worker)


@once
def _patch_mock() -> None:
    """`mock.patch` changes a library for the whole process, until the block ends."""

    def in_turns(function: Any) -> None:
        def enter(patch: Any) -> Any:
            current.ticket.take_turns("a sample uses mock.patch. Patch before the loader starts")
            return original(patch)

        original = divert(function, lambda: current.ticket and enter)

    mock = sys.modules["unittest.mock"]
    in_turns(mock._patch.__enter__)
    in_turns(mock._patch_dict.__enter__)


_PATCHES: dict[str, Callable[[], None]] = {
    "cv2": _patch_opencv,
    "unittest.mock": _patch_mock,
    "scipy.stats": _patch_scipy,
    "transformers.data.data_collator": patch_masking_collator,
}
