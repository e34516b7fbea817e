"""Patches for libraries that keep state for the whole process: OpenCV, SciPy and LMDB."""

import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from .patching import FunctionProxy, once, patch_lock, replace_everywhere
from .random_patches import HIDDEN_GENERATOR, ThreadRandomState, disable_accelerator_seeding
from .torch_patches import on_workers
from .transformers_patches import patch_masking_collator


def patch_libraries() -> None:
    """Patches those of the libraries that are in use by now."""
    _patch_lmdb()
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
            if environment is None:
                environment = _environments[place] = original(path, *args, **kwargs)
            return _SharedEnvironment(environment)

    class Opener(FunctionProxy):
        def __instancecheck__(self, instance: Any) -> bool:
            return isinstance(instance, original)

        def __mro_entries__(self, bases: Any) -> tuple[type]:
            return (original,)

    replace_everywhere([(original, Opener(original, on_workers(open_shared), "lmdb"))])


_PATCHES: dict[str, Callable[[], None]] = {
    "cv2": _patch_opencv,
    "scipy.stats": _patch_scipy,
    "transformers.data.data_collator": patch_masking_collator,
}
