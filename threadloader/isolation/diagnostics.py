"""Warnings and error notes for the cases in which threads cannot behave as processes do."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, ModuleType

from . import kinds
from .bytecode import Action, accesses_in, names_in
from .paths import format_path
from .plan import CopyPlan
from .usage import Use
from .user_code import is_user_module
from .variables import Variables

_MOST_WARNINGS = 64

_OPEN_LAZILY = (
    "Keep it in an attribute of the dataset that is None until __getitem__, __iter__ or "
    "worker_init_fn opens it, and set that back to None after reading samples outside the loader"
)
_SQLITE = (
    "A connection with functions, collations or temporary tables of its own cannot be opened again "
    f"for each worker. {_OPEN_LAZILY}. To share it instead, connect with check_same_thread=False."
)
_REMEDIES = {
    "SQLite objects created in a thread": f"Workers are threads. {_SQLITE}",
    "only works in main thread": "Workers are threads, which cannot call signal.signal(). Remove "
    "the call: Ctrl-C reaches the main thread alone, and timeout= bounds a slow sample.",
    "'_thread._local' object has no": "Workers are new threads, and a threading.local starts empty "
    "on each. Use a plain attribute: every worker has its own copy of the dataset.",
    "is already open in this process": "Workers are threads, and LMDB opens a path once in a "
    "process. Close the environment that was opened outside the loader, or let the dataset use it.",
    "event loop is already running": "Workers are threads, and share an event loop that was made "
    "before the loader started. Call asyncio.get_event_loop() or asyncio.run() in the sample.",
}
# Functions that change the whole process, and so under fork one worker alone.
_PROCESS_WIDE = {
    "chdir": "Use absolute paths.",
    "dup2": "Use contextlib.redirect_stdout, or redirect once outside the loader.",
    "logging.disable": "Set the level of that library's logger once, outside the loader.",
    "patch.dict": "Patch once, outside the loader.",
    "patch.object": "Patch once, outside the loader.",
    "setlocale": "Set it once, outside the loader.",
    "set_default_dtype": "Pass dtype= where tensors are made.",
    "set_default_tensor_type": "Pass dtype= where tensors are made.",
    "default_generator.manual_seed": "Call torch.manual_seed(), which seeds the worker alone.",
    "default_generator.set_state": "Call torch.set_rng_state(), which reaches the worker alone.",
}
_OPENCV_DRAWS = {("cv2", name) for name in ("randn", "randu", "randShuffle")}
_USES_OF_AN_ID = re.compile(
    "seed|rng|^Random|_identity|^(open|save|savez|write.*|imwrite|mk.*dirs?)$"
)


def add_remedy(error: BaseException, handles: list[str]) -> None:
    """Adds a note that says what to change, if the error is one that threads cause."""
    message = " ".join(part for part in error.args if isinstance(part, str))
    for symptom, remedy in _REMEDIES.items():
        if symptom in message:
            early = f" Opened before the loader started: {', '.join(handles)}." if handles else ""
            error.add_note(remedy + early)


class IsolationWarning(UserWarning):
    """Says that batches may differ from those of torch's worker processes, and what to change."""


def warn_of_shared_state(plan: CopyPlan, variables: Variables, workers: int) -> None:
    """Warns, before the first batch, of all that could make it differ from a forked worker's."""
    counters = (
        f"Workers both add to {format_path(path)} and read it. They all share it, whereas "
        "processes would each count on their own. For one value per worker, keep it in an "
        "attribute of the dataset. If sharing is meant, guard it with a threading.Lock."
        for path in variables.policy.counters
    )
    queues = (
        f"Workers both put into and get from {format_path(path)}. They all share that queue, "
        "and so take each other's items. Make it in __iter__ or worker_init_fn."
        for path in plan.queues[:_MOST_WARNINGS]
        if workers > 1 and _puts_and_gets(variables.functions, format_path(path))
    )
    mappings = (
        f"{format_path(path)} is an mmap, and workers call seek(). They all share its position, "
        "so they can get wrong data. Take slices of it instead."
        for path in plan.mappings[:_MOST_WARNINGS]
        if workers > 1 and any("seek" in names_in(each.__code__) for each in variables.functions)
    )
    handles = _handle_warnings(plan, workers)
    process = _process_warnings(variables.functions, workers)
    for message in (*handles, *mappings, *counters, *queues, *process):
        warnings.warn(message, IsolationWarning, stacklevel=2)


def _puts_and_gets(functions: list[FunctionType], path: str) -> bool:
    name = re.sub(r"^the (global|variable) | in \S+$", "", path).rpartition(".")[2]
    paths = (access.path for each in functions for access in accesses_in(each.__code__))
    calls = {path[-2].removesuffix("_nowait") for path in paths if path[-3:-2] == (name,)}
    return {"put", "get"} <= calls


def _handle_warnings(plan: CopyPlan, workers: int) -> Iterator[str]:
    uncopied = plan.uncopied & plan.iterators.keys()
    handles = plan.handles + [(plan.iterators[key], "an iterator") for key in uncopied]
    for path, description in handles[:_MOST_WARNINGS]:
        if description in kinds.ONE_SHOT:
            yield (
                f"{format_path(path)} is {description} from before the loader started, which "
                "cannot be copied. All workers and epochs use up the same one. Make it in "
                "__iter__ instead."
            )
        elif workers > 1:
            remedy = _SQLITE if "sqlite" in description else f"{_OPEN_LAZILY}."
            yield (
                f"{format_path(path)} is {description} from before the loader started. All "
                f"workers share it and its position, so they can get wrong data. {remedy}"
            )


def _process_warnings(functions: list[FunctionType], workers: int) -> Iterator[str]:
    """Yields a warning for each use of state that belongs to the whole process."""
    names = {name for function in functions for name in names_in(function.__code__)}
    for function in functions:
        place, own_names = function.__qualname__, names_in(function.__code__)
        paths = [access.path for access in accesses_in(function.__code__)]
        for call, remedy in _PROCESS_WIDE.items():
            if any(f".{call}.()" in "." + ".".join(path) for path in paths):
                yield f"{place} calls {call}, which on a worker changes the whole program. {remedy}"
        for call in sorted({"getpid", "current_process"} & own_names) if workers > 1 else ():
            is_harmless = _detects_fork(function) or _only_logs(function, call)
            if any(map(_USES_OF_AN_ID.search, own_names)) and not is_harmless:
                yield (
                    f"{place} calls {call}(), which is the same for all workers, since they are "
                    "threads. To tell them apart, use get_worker_info().id."
                )
        for name in _toggled_settings(function):
            yield (
                f"{place} sets {name} and sets it back, but all workers and the training loop "
                "share it. Set it once, outside the loader."
            )
        if "setRNGSeed" not in names and _OPENCV_DRAWS & {path[:2] for path in paths}:
            yield (
                f"{place} draws from OpenCV's generator, which starts alike on every new thread. "
                "Call cv2.setRNGSeed(get_worker_info().seed % 2**31) in worker_init_fn."
            )
    for key in sorted(_environment_round_trips(functions)):
        yield (
            f"Workers set and read os.environ{key}, which the whole program shares. For one value "
            "per worker, keep it on get_worker_info().dataset."
        )


def _toggled_settings(function: FunctionType) -> list[str]:
    """The attributes of libraries' modules that it assigns more than once."""
    stores = (a.path for a in accesses_in(function.__code__) if a.is_global and a.store)
    toggled = [path for path, count in Counter(stores).items() if count > 1 and len(path) == 2]
    return [
        f"{root}.{name}"
        for root, name in toggled
        if isinstance(module := function.__globals__.get(root), ModuleType)
        and not is_user_module(module)
        and name not in ("stdout", "stderr", "showwarning")  # which each worker has to itself
    ]


def _only_logs(function: FunctionType, call: str) -> bool:
    calls = (access for access in accesses_in(function.__code__) if call in access.path)
    return all(Use((), access, function).is_logged for access in calls)


def _detects_fork(function: FunctionType) -> bool:
    """Whether it keeps the process id, as code does that reopens its files after a fork."""
    paths = [a.path for a in accesses_in(function.__code__) if a.action is Action.ASSIGN]
    return any(len(path) > 1 and ("pid" in path[-1] or path[-1] == "[]") for path in paths)


def _environment_round_trips(functions: list[FunctionType]) -> set[str]:
    written, read = set(), set()
    for function in functions:
        for access in accesses_in(function.__code__):
            step = (
                access.path[access.path.index("environ") + 1 :][:1]
                if "environ" in access.path
                else ()
            )
            if step and access.action is Action.ASSIGN:
                written.add(step[0])
            elif "getenv" in access.path or (step and access.action is Action.READ):
                read |= {*step, *(f"[{name}]" for name in names_in(function.__code__))}
    return {key for key in written & read if key.startswith("[")}
