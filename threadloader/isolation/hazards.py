"""Finds the places where threads cannot match fork, and says what to do about each."""

import dis
import sysconfig
import types
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from . import kinds
from .survey import Survey, closure_of, spell

_SAMPLED_VALUES = 509  # prime, so that the samples do not line up with one column
_SAMPLED_ITEMS = 31
_MOST_WATCHED = 64
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

_OPEN_LAZILY = (
    "Keep it in an attribute of the dataset that is None until __getitem__, __iter__ or "
    "worker_init_fn opens it, and set that back to None after reading samples outside the loader"
)
_SQLITE = f"{_OPEN_LAZILY}. To share one connection instead, connect with check_same_thread=False."
_REMEDIES = {
    "SQLite objects created in a thread": f"Workers are threads. {_SQLITE}",
    "only works in main thread": "Workers are threads, which cannot call signal.signal(). Remove "
    "the call: Ctrl-C reaches the main thread alone, and timeout= bounds a slow sample.",
    "is already open in this process": "Workers are threads, and LMDB opens a path once in a "
    "process. Close the environment that was opened outside the loader, or let the dataset use it.",
}


def add_remedy(error: BaseException, handles: list[str]) -> None:
    """Notes on an error from a worker what to change, if it is one that threads cause."""
    message = " ".join(part for part in error.args if isinstance(part, str))
    for symptom, remedy in _REMEDIES.items():
        if symptom in message:
            early = f" Opened before the loader started: {', '.join(handles)}." if handles else ""
            error.add_note(remedy + early)


def warn_of_shared_state(survey: Survey) -> None:
    handles = [(spell(path), description) for path, description in survey.handles]
    handles += [
        (spell(survey.iterators[key]), "an iterator")
        for key in survey.uncopied & survey.iterators.keys()
    ]
    assigned = []
    for function in _user_functions(survey):
        read, written = _outer_names(function.__code__)
        place = function.__qualname__
        outer = {name: function.__globals__.get(name) for name in read} | dict(closure_of(function))
        for name, value in outer.items():
            if description := kinds.describe_handle(value):
                handles.append((f"the variable {name} in {place}", description))
        assigned += [(place, name) for name in written]
    for name, description in handles[:_MOST_WATCHED]:
        remedy = _SQLITE if "sqlite" in description else f"{_OPEN_LAZILY}."
        warnings.warn(
            f"{name} is {description} from before the loader started. All workers share it and "
            f"its position, so they can get wrong data. {remedy}",
            stacklevel=2,
        )
    for place, name in assigned:
        warnings.warn(
            f"{place} assigns to the outer variable {name}, which all worker threads share. For "
            "one value per worker, keep it on the dataset: get_worker_info().dataset is the "
            "worker's own copy.",
            stacklevel=2,
        )


def _user_functions(survey: Survey) -> Iterator[types.FunctionType]:
    """Those that run on workers, less the installed libraries'."""
    methods = (
        member
        for kind in survey.classes
        for name, member in vars(kind).items()
        if name == "__call__" or (issubclass(kind, Dataset) and name != "__init__")
    )
    for function in (*survey.functions, *methods):
        is_function = type(function) is types.FunctionType
        if is_function and not function.__code__.co_filename.startswith(_LIBRARY_FOLDERS):
            yield function


@lru_cache(maxsize=1024)
def _outer_names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that the code reads, and the globals and nonlocals that it assigns."""
    read, written = set(), set()
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            read.add(step.argval)
        elif step.opname == "STORE_GLOBAL" or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            written.add(step.argval)
    return sorted(read), sorted(written)


class Watch:
    """Notices, from samples, when data that all workers share changes during an epoch."""

    def __init__(self, survey: Survey) -> None:
        self._probes: list[tuple[str, Callable[[], Any]]] = [
            (spell(path), partial(_fingerprint, value))
            for path, value in survey.bulk[:_MOST_WATCHED]
        ]
        self._classes = [
            kind
            for kind in survey.classes
            if issubclass(kind, Dataset) and kinds.package_of(kind) != "torch"
        ]
        self.start()

    def start(self) -> None:
        self._prints = [probe() for _, probe in self._probes]
        self._class_handles = set(self._handles_on_classes())

    def check(self) -> None:
        for (name, probe), before in zip(self._probes, self._prints, strict=True):
            if probe() != before:
                warnings.warn(
                    f"{name} changed during the epoch. It is too big to copy, so all workers and "
                    "the training loop share it and see each other's edits. Copy a sample before "
                    "editing it in place (.copy() or .clone()), make big scratch arrays on first "
                    'use, or pass isolation="deep". A cache that is only ever filled is harmless.',
                    stacklevel=2,
                )
        for name in set(self._handles_on_classes()) - self._class_handles:
            warnings.warn(
                f"{name} was opened on the class, so all workers share it and can get wrong data. "
                "Assign it to self instead.",
                stacklevel=2,
            )

    def _handles_on_classes(self) -> Iterator[str]:
        for kind in self._classes:
            for name, value in list(vars(kind).items()):
                if type(value) is not types.FunctionType and kinds.describe_handle(value):
                    yield f"{kind.__name__}.{name}"


def _fingerprint(value: Any, depth: int = 2) -> Any:
    kind = type(value)
    if kind is torch.Tensor and value.is_cpu and value.layout is torch.strided:
        try:
            return value._version, _fingerprint(value.numpy(), depth)
        except (TypeError, RuntimeError):  # a dtype that numpy lacks, or an inference tensor
            return 0 if value.is_inference() else value._version
    if issubclass(kind, np.ndarray):
        count = min(_SAMPLED_VALUES if depth == 2 else _SAMPLED_ITEMS, value.size)
        places = np.linspace(0, value.size - 1, count, dtype=np.int64)
        return np.asarray(value).flat[places].tobytes()
    if depth and issubclass(kind, list | tuple):
        items = value[:: max(len(value) // _SAMPLED_ITEMS, 1)]
    elif depth and issubclass(kind, dict):
        try:
            items = list(islice(dict.values(value), _SAMPLED_ITEMS))
        except RuntimeError:  # it is changing size right now
            return None
    else:
        return id(value)
    return len(value), [_fingerprint(item, depth - 1) for item in items]
