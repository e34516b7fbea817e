"""The states of files, connections, threads and other objects whose state is in C."""

import asyncio
import copy
import gc
import io
import itertools
import mmap
import operator
import os
import sqlite3
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from . import kinds, sqlite
from .arrays import Copied
from .current import current
from .libraries import home_of
from .memory import address_of
from .states import Budget, Immutable, Part, Rebuilt, State, Structure

_OPEN_LATER = "Make it on the worker: in __iter__, in worker_init_fn, or on first use"


class Opaque(State):
    """An object that cannot be copied, and that workers can use in turns."""

    __slots__ = ()

    def __init__(self, original: Any) -> None:
        self.original = original

    def build(self, copier: Any) -> Any:
        kind = type(self.original)
        copier.take_turns(
            f"{copier.name_of(self.original)} is a {home_of(kind)}.{kind.__name__}, whose state "
            f"cannot be copied. {_OPEN_LATER}. If it is thread-safe, pass it to "
            "threadloader.shared()"
        )
        return self.original


class _Refused:
    """Takes the place of an object that a worker must not use."""

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self._refuse = refuse

    def __iter__(self) -> "_Refused":
        return self

    def __next__(self) -> NoReturn:
        self._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()


class Unusable(State):
    """An object that cannot be copied, and that one worker would use up for all."""

    __slots__ = ("_what",)

    def __init__(self, original: Any, what: str) -> None:
        self.original, self._what = original, what

    def build(self, copier: Any) -> Any:
        message = (
            f"{copier.name_of(self.original)} is {self._what} from before the loader started, and "
            f"workers cannot each have a copy of it. {_OPEN_LATER}. To let them all take from the "
            "same one, pass it to threadloader.shared()."
        )
        return copier.refused(self.original, _Refused(lambda: copier.refuse(message)))


class Connection(State):
    __slots__ = ("_recipe",)

    def __init__(self, connection: sqlite3.Connection, budget: Budget) -> None:
        self.original, self._recipe = connection, sqlite.recipe_for(connection)

    def build(self, copier: Any) -> Any:
        if self._recipe:
            return copier.closing(sqlite.reopen(type(self.original), self._recipe))
        try:
            self.original.cursor().close()
        except sqlite3.ProgrammingError:
            what = (
                "a sqlite connection with check_same_thread and with functions or tables of its own"
            )
            return Unusable(self.original, what).build(copier)
        return Opaque(self.original).build(copier)


def cursor_state(cursor: sqlite3.Cursor, budget: Budget) -> State:
    settings = cursor.description is not None, cursor.row_factory, cursor.arraysize
    return Rebuilt(cursor, sqlite.new_cursor, cursor.connection, *settings)


class _Reopened(State):
    __slots__ = ("_open",)

    def __init__(self, original: Any, open_again: Callable[[], Any]) -> None:
        self.original, self._open = original, open_again

    def build(self, copier: Any) -> Any:
        try:
            return self._open()
        except (OSError, ValueError):
            return Opaque(self.original).build(copier)


class _InTurnsIfRead:
    def __init__(self, file: Any, take_turns: Callable[[], object]) -> None:
        self._file, self._take_turns = file, take_turns

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("name", "mode", "write", "flush", "close", "_")):
            self._take_turns()
        return getattr(vars(self).get("_file"), name)

    def __iter__(self) -> Any:
        self._take_turns()
        return iter(self._file)


class _ReadAndWritten(Opaque):
    """A file whose position matters only if samples read it."""

    __slots__ = ()

    def build(self, copier: Any) -> Any:
        return _InTurnsIfRead(self.original, partial(super().build, copier))


def file_state(file: Any, budget: Budget) -> State | None:
    """A file that is only read is opened again. One that is only written is shared."""
    if file.closed or not file.readable():
        return None
    try:
        position = file.tell()
    except OSError:
        return Unusable(file, "a stream, or a text file that next() has read from,")
    if file.writable():
        return _ReadAndWritten(file)

    def at_position(twin: Any) -> Any:
        twin.seek(position)
        return twin

    if type(file) is io.TextIOWrapper:
        settings = file.encoding, file.errors, _newline_of(file)
        return Rebuilt(file, lambda x: at_position(io.TextIOWrapper(x, *settings)), file.buffer)
    if type(file) is not io.FileIO:
        return Rebuilt(file, lambda raw: at_position(io.BufferedReader(raw)), file.raw)
    status, name = os.fstat(file.fileno()), file.name
    is_linux = sys.platform == "linux"  # where it works even if the file has moved
    path = f"/proc/self/fd/{file.fileno()}" if is_linux else name

    def open_again() -> Any:
        twin = io.FileIO(os.fspath(path) if type(path) is not int else "")
        twin.name = name
        if not os.path.samestat(status, os.fstat(twin.fileno())):
            twin.close()
            raise OSError
        return at_position(twin)

    return _Reopened(file, open_again)


def decompressing_state(reader: Any, budget: Budget) -> State:
    """For the inside of a gzip, bz2 or xz file. A copy starts again, and its buffer then seeks."""

    def make(names: dict[str, Any]) -> Any:
        twin = kinds.blank(type(reader))
        vars(twin).update(names)
        twin._rewind()
        twin._decompressor = twin._decomp_factory(**twin._decomp_args)
        return twin

    return Rebuilt(reader, make, vars(reader) | {"_decompressor": None})


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """A text file's `newline`, for which it has no attribute."""
    for part in gc.get_referents(file):
        if type(part) is str and part in ("", "\n", "\r", "\r\n"):
            return part
    return None


def mmap_state(mapped: mmap.mmap, budget: Budget) -> State | None:
    """Maps the file again, for a position of the worker's own."""
    if mapped.closed:
        return None
    values, position = np.frombuffer(mapped, np.uint8), mapped.tell()
    address, size, is_writable = address_of(values), len(values), values.flags.writeable
    mapping = budget.mappings.at(address)
    if mapping is None or not mapping.is_shared:
        return Opaque(mapped)

    def open_again() -> Any:
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        with open(mapping.path, "r+b" if is_writable else "rb") as file:
            offset = mapping.offset + address - mapping.start
            twin = mmap.mmap(file.fileno(), size, access=access, offset=offset)
        twin.seek(position)
        return twin

    return _Reopened(mapped, open_again)


class _SharedLock:
    """A lock that all workers share. One that has the turn gives it up while it waits for this."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not (blocking and current.ticket and current.ticket.has_turn):
            return self._lock.acquire(blocking, timeout)
        if self._lock.acquire(False):
            return True
        with current.ticket.without_turn():
            return self._lock.acquire(True, timeout)

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_lock"), name)


class Lock(State):
    __slots__ = ()

    def __init__(self, lock: Any, budget: Budget) -> None:
        self.original = lock

    def build(self, copier: Any) -> Any:
        if copier.shares_locks():
            return _SharedLock(self.original)
        return threading.RLock() if hasattr(self.original, "_is_owned") else threading.Lock()


class EventLoop(State):
    __slots__ = ()

    def __init__(self, loop: Any, budget: Budget) -> None:
        self.original = loop

    def build(self, copier: Any) -> Any:
        loop = self.original
        is_idle = not (loop.is_running() or loop.is_closed())
        return copier.closing(asyncio.new_event_loop()) if is_idle else loop


def hdf5_state(file: Any, budget: Budget) -> State | None:
    """A handle of the worker's own, so that closing it leaves the others open."""
    return (
        Rebuilt(file, lambda: type(file)(file.id.reopen())) if file and file.mode == "r" else None
    )


def dict_view_state(view: Any, budget: Budget) -> State:
    method = type(view).__name__.rpartition("_")[2]
    return Immutable(view, operator.methodcaller(method), gc.get_referents(view)[0])


class Local(State):
    """A threading.local, with the values of the thread that starts the workers."""

    __slots__ = ("_values",)

    def __init__(self, local: Any, budget: Budget) -> None:
        self.original = local
        self._values = dict(threading.local.__getattribute__(local, "__dict__"))

    def parts(self) -> Iterable[Part]:
        return ((".{}", name, value) for name, value in self._values.items())

    def build(self, copier: Any) -> Any:
        clone = threading.local.__new__(type(self.original))
        copier.later(self._fill, clone)
        return clone

    def _fill(self, clone: Any, copier: Any) -> None:
        values = {name: copier.shell(value) for name, value in self._values.items()}
        threading.local.__getattribute__(clone, "__dict__").update(values)


def thread_state(thread: threading.Thread, budget: Budget) -> State:
    """A thread that has been started has ended, as it has in a forked child."""
    has_started, own = thread.ident is not None, vars(threading.Thread()).keys()
    names = {name: value for name, value in vars(thread).items() if name not in own}
    work = [getattr(thread, name, None) for name in ("_target", "_args", "_kwargs")]

    def make(names: dict[str, Any], target: Any, args: Any, kwargs: Any) -> threading.Thread:
        twin = object.__new__(type(thread))
        threading.Thread.__init__(
            twin, None, target, thread.name, args, kwargs, daemon=thread.daemon
        )
        if has_started:
            twin.run = lambda: None  # type: ignore[method-assign]
            threading.Thread.start(twin)
            threading.Thread.join(twin)
        vars(twin).update(names)
        return twin

    return Rebuilt(thread, make, *(({}, None, (), {}) if has_started else (names, *work)))


def executor_state(pool: Any, budget: Budget) -> State:
    start = getattr(pool, "_initializer", None), getattr(pool, "_initargs", ())
    return Rebuilt(pool, ThreadPoolExecutor, pool._max_workers, pool._thread_name_prefix, *start)


class _Unpickled(Rebuilt):
    __slots__ = ()

    def __init__(self, original: Any, reduced: tuple[Any, ...]) -> None:
        make, args, state, items, pairs = (*reduced, None, None, None)[:5]
        rebuild = partial(copy._reconstruct, None, None)  # type: ignore[attr-defined]
        super().__init__(original, rebuild, make, args, state, list(items or ()), list(pairs or ()))

    def build(self, copier: Any) -> Any:
        try:
            return super().build(copier)
        except Exception:
            return _uncopyable(self.original).build(copier)


def _uncopyable(value: Any) -> State:
    if hasattr(type(value), "__next__") or type(value).__name__ == "TextReader":  # pandas's
        return Unusable(value, "an iterator")
    return Opaque(value)


def compiled_state(value: Any, budget: Budget) -> State | None:
    """Copies an object in whatever way its class offers."""
    kind = type(value)
    if kind is itertools.count:  # which Python 3.14 no longer pickles
        with suppress(ValueError):
            numbers = [int(each) for each in repr(value)[6:-1].split(",")]
            return Rebuilt(value, itertools.count, *numbers)
    with suppress(Exception):
        if hasattr(kind, "__deepcopy__"):
            return Copied(value, copy.deepcopy, Budget(1))
        if kind.__module__.lstrip("_").startswith(("hashlib", "blake2", "sha", "md5", "xxhash")):
            return Copied(value, kind.copy, budget)
        if isinstance(reduced := value.__reduce_ex__(4), str):  # a global of its library
            return None
        return _Unpickled(value, reduced)
    return _uncopyable(value)


def object_state(value: Any, budget: Budget) -> State:
    """For an object that is its attributes, unless one of them is a pointer that SWIG made."""
    names = kinds.instance_dict(value)
    if type(names.get("this")).__name__ == "SwigPyObject":
        is_copyable = hasattr(type(value), "__deepcopy__")
        return Copied(value, copy.deepcopy, budget, sys.maxsize) if is_copyable else Opaque(value)
    return Structure(value)


def weak_state(reference: Any, budget: Budget) -> State | None:
    is_proxy = type(reference) in weakref.ProxyTypes
    with suppress(ReferenceError):
        target = reference.__repr__.__self__ if is_proxy else reference()
        make = weakref.proxy if is_proxy else type(reference)
        return None if target is None else Immutable(reference, make, target)
    return None
