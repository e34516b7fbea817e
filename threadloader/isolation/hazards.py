"""Finds the places where threads cannot match fork, and says what to do about each."""

import dis
import sysconfig
import types
import warnings
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from torch.utils.data import Dataset

from . import kinds
from .survey import Survey, closure_of, spell

_MOST_WARNINGS = 64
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
    "'_thread._local' object has no": "Workers are new threads, and a threading.local starts empty "
    "on each. Use a plain attribute: every worker has its own copy of the dataset.",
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


def warn_of_shared_state(survey: Survey, workers: int) -> None:
    handles = [(spell(path), description) for path, description in survey.handles]
    handles += [
        (spell(survey.iterators[key]), "an iterator")
        for key in survey.uncopied & survey.iterators.keys()
    ]
    assigned = []
    for function in _user_functions(survey):
        read, written, edited = _outer_names(function.__code__)
        place = function.__qualname__
        outer = {name: function.__globals__.get(name) for name in read} | dict(closure_of(function))
        for name, value in outer.items():
            if description := kinds.describe_handle(value):
                handles.append((f"the variable {name} in {place}", description))
        assigned += [(place, name) for name in written if workers > 1]
        for name in edited:
            if id(outer[name]) in survey.copied:
                warnings.warn(
                    f"{place} sets an attribute of the global {name}, but each worker reads a copy "
                    "of that object. Reach it through get_worker_info().dataset instead.",
                    stacklevel=2,
                )
    for name, description in handles[:_MOST_WARNINGS]:
        if description in kinds.ONE_SHOT:
            warnings.warn(
                f"{name} is {description} from before the loader started, which cannot be copied. "
                "All workers and epochs use up the same one. Make it in __iter__ instead.",
                stacklevel=2,
            )
        elif workers > 1:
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
def _outer_names(code: types.CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals that the code reads, the globals and nonlocals that it assigns, and the globals
    whose attributes it assigns."""
    read, written, edited = set(), set(), set()
    for step, following in pairwise(dis.get_instructions(code)):
        if step.opname == "LOAD_GLOBAL":
            read.add(step.argval)
            if following.opname == "STORE_ATTR":
                edited.add(step.argval)
        elif step.opname == "STORE_GLOBAL" or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            written.add(step.argval)
    return sorted(read), sorted(written), sorted(edited)
