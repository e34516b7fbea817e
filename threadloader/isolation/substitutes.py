"""What a worker's code gets in place of the functions that take the worker for a process."""

import atexit
import builtins
import ctypes
import gc
import heapq
import importlib
import locale
import multiprocessing
import os
import pickle
import pkgutil
import pydoc
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch

from .current import current
from .descriptors import Descriptors
from .gate import Setting
from .imports import Imports
from .kinds import is_exported
from .lazy import settled
from .loans import LENT, owned
from .process_settings import set_on_worker
from .process_state import own_stream
from .signals import refuse_timer

_LOCALE = Setting(
    "the locale", partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)
)
_FOREIGN_CODE = (
    "samples call a library through ctypes, and it is not known to be thread-safe. If it is, pass "
    "the name of the module that calls it to threadloader.shared()"
)
# Each original with the name of the method that stands in for it, and is given it first.
_FUNCTIONS = {
    (os, "getpid"): "_getpid",
    (os, "getppid"): "_getppid",
    (multiprocessing, "current_process"): "_current_process",
    (atexit, "register"): "_register",
    **dict.fromkeys([(importlib, "import_module"), (pydoc, "locate")], "_importing"),
    (pkgutil, "resolve_name"): "_importing",
    **{(heapq, name): "_on_a_heap" for name in heapq.__all__ if name.startswith("heap")},
    (locale, "setlocale"): "_set_locale",
    (os, "dup2"): "_in_turns",
    **dict.fromkeys([(os, "open"), (os, "dup"), (os, "pipe")], "_opening"),
    **dict.fromkeys([(os, "close"), (os, "fdopen"), (builtins, "open")], "_handing_over"),
    **dict.fromkeys([(signal, "alarm"), (signal, "setitimer")], "_timer"),
    **dict.fromkeys([(pickle, "load"), (pickle, "loads"), (torch, "load")], "_unpickling"),
}
# These give a view of an array that no hook follows.
_VIEWERS = [
    *((torch, name) for name in ("from_numpy", "as_tensor", "asarray", "frombuffer")),
    *((np, name) for name in ("asarray", "ascontiguousarray", "asfortranarray", "frombuffer")),
]
_FOREIGN = ("CDLL", "PyDLL", "cdll", "WinDLL", "windll")
_ORIGINALS = {
    id(original): (original, method)
    for (module, name), method in _FUNCTIONS.items()
    if (original := getattr(module, name, None))
}
_FOREIGN_IDS = {id(getattr(ctypes, name)) for name in _FOREIGN if hasattr(ctypes, name)}
# The attributes that a worker's code must read through a hook.
NAMES = frozenset(
    {
        *(name for _, name in (*_FUNCTIONS, *_VIEWERS)),
        *_FOREIGN,
        "modules",
        "__subclasses__",
        "default_generator",
        "stdout",
        "stderr",
    }
)


def _owning(view: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) in LENT:
            return view(owned(args[0]), *args[1:], **kwargs)
        return view(*args, **kwargs)

    return call


_OWNING = {id(view): _owning(view) for view in (getattr(*each) for each in _VIEWERS)}
# Of all that has a substitute, but for sys.stdout and sys.stderr.
IDS = {*_ORIGINALS, *_OWNING, *_FOREIGN_IDS, id(sys.modules), id(torch.default_generator)}


class _Modules(MutableMapping[str, Any]):
    """`sys.modules`, with the worker's views of the modules."""

    def __init__(self, program: Any) -> None:
        self._program = program

    def __getitem__(self, name: str) -> Any:
        return self._program[sys.modules[name]]

    def __contains__(self, name: Any) -> bool:
        return name in sys.modules

    def __setitem__(self, name: str, module: Any) -> None:
        sys.modules[name] = module

    def __delitem__(self, name: str) -> None:
        del sys.modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(sys.modules))

    def __len__(self) -> int:
        return len(sys.modules)


class Substitutes:
    def __init__(self, program: Any) -> None:
        self.descriptors, self.imports = Descriptors(), Imports(program)
        self.thread_id = self._process_id = os.getpid()
        self._program = program
        self._made: dict[int, Any] = {id(sys.modules): _Modules(program), **_OWNING}
        self._process: Any = None
        self._unpickled: set[type] = set()

    def find(self, value: Any) -> Any:
        """Returns the substitute for `value`, or `value` itself."""
        key = id(value)
        if key in self._made:
            return self._made[key]
        if key in _ORIGINALS:
            original, method = _ORIGINALS[key]
            return self._made.setdefault(key, partial(getattr(self, method), original))
        if value is torch.default_generator and current.streams:
            return current.streams.torch
        if key in _FOREIGN_IDS:
            self._program.take_turns(_FOREIGN_CODE)
        return own_stream(value)

    def builtins(self) -> dict[str, Any]:
        original_of = self._program.original_of
        return {
            "id": lambda value, /: id(original_of(value)),
            "open": self.find(open),
            "__import__": self.imports.import_statement,
        }

    def _getpid(self, getpid: Callable[[], int]) -> int:
        """The thread's id, which no process has meanwhile."""
        return self.thread_id if getpid() == self._process_id else getpid()

    def _getppid(self, getppid: Callable[[], int]) -> int:
        return self._process_id if os.getpid() == self._process_id else getppid()

    def _current_process(self, current_process: Callable[[], Any]) -> Any:
        if os.getpid() != self._process_id:
            return current_process()
        if self._process is None:
            unstarted = multiprocessing.Process(daemon=True)  # which is numbered as a child is
            names = {"pid": self.thread_id, "ident": self.thread_id, "is_alive": lambda: True}
            public = {name: getattr(unstarted, name) for name in ("name", "daemon", "authkey")}
            self._process = types.SimpleNamespace(**vars(unstarted), **names, **public)
        return self._process

    def _register(self, register: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function  # a worker process ends without running it

    def _importing(self, load: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(load, *args, **kwargs)
        return (
            self.imports.view(call()) if args and args[0] in sys.modules else self.imports.run(call)
        )

    def _on_a_heap(self, function: Any, heap: Any, *args: Any) -> Any:
        return function(settled(heap), *args)  # its C code passes over a lazy list's methods

    def _set_locale(self, setlocale: Any, category: int, locale: Any = None) -> str:
        if locale is not None and current.ticket:
            set_on_worker(_LOCALE)
        return setlocale(category, locale)

    def _in_turns(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        self._program.take_turns(
            f"a sample calls os.{function.__name__}, which changes the whole process. Call it "
            "once, before the loader starts"
        )
        return function(*args, **kwargs)

    def _opening(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        opened = function(*args, **kwargs)
        for descriptor in opened if type(opened) is tuple else [opened]:
            self.descriptors.add(descriptor)
        return opened

    def _handing_over(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is int and kwargs.get("closefd", True):
            self.descriptors.discard(args[0])
        return function(*args, **kwargs)

    def _timer(self, function: Any, *args: Any) -> Any:
        is_alarm = function.__name__ == "alarm"
        if args[not is_alarm]:
            refuse_timer(f"signal.{function.__name__}")
        return 0 if is_alarm else (0.0, 0.0)

    def _unpickling(self, load: Any, *args: Any, **kwargs: Any) -> Any:
        """The classes of what it returns may be named nowhere in the worker's code."""
        result = load(*args, **kwargs)
        level, kinds = [result], set[type]()
        for _ in range(3):
            kinds.update(map(type, level))
            level = [x for x in gc.get_referents(*level)[:32] if not callable(x)]
        for kind in kinds - self._unpickled:
            self._unpickled.add(kind)
            if is_exported(kind):
                self._program.adopt(kind)
        return result

    def start(self) -> None:
        """Call on the worker's thread."""
        self.thread_id = threading.get_native_id()
