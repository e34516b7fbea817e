"""Keeps a forked child from freeing the thread-local values of the workers that it does not have.

Python frees them inside `fork()`. One that owns threads, as PyAV's scaler does, then waits for
those threads for ever.
"""

import ctypes
import gc
import sys
import threading
from typing import Any

_held: dict[int, list[Any]] = {}  # by the thread that is forking


def hold() -> None:
    """Holds every thread's values in the `threading.local` objects that are globals."""
    # Through gc, since reading an attribute of a lazy module would import it.
    namespaces = _dicts_in(list(sys.modules.values()))
    found = [x for x in gc.get_referents(*namespaces) if issubclass(type(x), threading.local)]
    _held[threading.get_ident()] = _dicts_in(_dicts_in(found))


def release() -> None:
    _held.pop(threading.get_ident(), None)


def keep_for_ever() -> None:
    for values in _held.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(values))  # also past the interpreter's exit


def _dicts_in(objects: list[Any]) -> list[Any]:
    return [each for each in gc.get_referents(*objects) if type(each) is dict]
