"""Builds each worker's private state: its copy of the user's code, generators and worker info."""

import contextvars
import copy
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker as torch_worker

from .copying import WorkerCopy
from .current import current
from .diagnostics import warn_of_shared_state
from .generators import set_state, state_of
from .helper_threads import detach
from .library_patches import patch_libraries
from .mutations import MutationDetector
from .overrides import Overrides
from .paths import format_path
from .plan import CopyPlan
from .process_state import WorkerSys, release_process_state
from .random_patches import patch_random_functions
from .reseeding import Reseeder
from .sharing import MISSING
from .streams import Streams
from .thread_count import set_own_thread_count
from .torch_patches import patch_torch_for_workers
from .unseen import UnseenCode
from .variables import Variables

ISOLATIONS = ("auto", "deep", "none")

# Copies that outlive their worker, as those with a reference cycle do, by id. Python may not
# collect them for many epochs, and they hold memory and open files.
_lingering: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_MOST_LINGERING = 8
_worker_numbers = itertools.count()  # through the program's life


class UserCode(NamedTuple):
    """The user's objects that run on a worker."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any


class Scope:
    """One worker's private state. A new one shares everything; the functions below fill it in."""

    def __init__(self, code: UserCode, has_own_thread: bool) -> None:
        self.code = code
        self.streams: Streams | None = None
        self.worker_info: Any = None
        self.generators: Sequence[Any] = ()  # those that the user's objects own
        self.handles: list[str] = []  # the names of what was open before the loader started
        self.method_caches: dict[Any, int] = {}
        self.reseeder: Reseeder | None = None
        self.overrides: Overrides | None = None
        self.unseen: UnseenCode | None = None
        self.borrowed: Sequence[Any] = ()  # generators that the program goes on drawing from
        self.on_release: Callable[[], object] = lambda: None
        self._contexts = ExitStack()  # those that the current thread has entered
        self._helpers: dict[int, dict[str, Any]] = {}
        self._has_own_thread = has_own_thread
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        self._context = contextvars.copy_context()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Makes this the calling thread's state."""
        if self._has_own_thread:
            set_own_thread_count(1)
            torch.set_grad_enabled(self._grad_enabled)
            for variable, value in self._context.items():
                variable.set(value)
            current.worker_info = self.worker_info
            current.helpers = None if self.worker_info is None else self._helpers
            if self.overrides:
                current.overrides = self.overrides.values
                torch.set_autocast_enabled("cpu", self._autocast[0])
                torch.set_autocast_dtype("cpu", self._autocast[1])
        with ExitStack() as self._contexts:
            for generator in self.borrowed:
                self._contexts.callback(set_state, generator, state_of(generator))
            if self.streams:
                self._contexts.enter_context(self.streams.active())
            if self.reseeder:
                self._contexts.enter_context(self.reseeder.operator_hook())
            if self.unseen:
                self._contexts.enter_context(self.unseen.watching())
            yield

    def restart_randomness(self, seed: int) -> None:
        """Makes every draw from here on a function of `seed`."""
        assert self.streams is not None and self.reseeder is not None
        self.streams.restart(seed)
        self.reseeder.restart(seed)

    def prepare_reseeding(self) -> None:
        """Finds the generators that `seed=` must cover. Call it once, after worker_init_fn."""
        if self.reseeder is None:
            return
        has_init = self.worker_info is not None and self.code.worker_init_fn is not None
        if has_init or self.reseeder.has_many:
            variables = self.overrides.current_values() if self.overrides else {}
            borrowed = {str(id(generator)): generator for generator in self.borrowed}
            plan = CopyPlan(self.code._asdict() | variables | borrowed, False, copies=0)
            if has_init:
                # A stream is seeded once for each worker, as worker_init_fn has just done.
                is_stream = isinstance(self.code.dataset, IterableDataset)
                self.reseeder.adopt(plan, unseeded_only=is_stream)
            if self.reseeder.has_many:
                self.reseeder.make_lazy(plan)
                self._contexts.enter_context(self.reseeder.operator_hook())

    def release(self) -> None:
        """Drops the copy, so that what it opened closes on the thread that opened it."""
        if self.worker_info is not None and current.worker_info is self.worker_info:
            current.worker_info = current.helpers = current.overrides = None
        detach(self._helpers)
        for cache, size in self.method_caches.items():
            if cache.cache_info().currsize > size:  # its keys would keep every epoch's copies
                cache.cache_clear()
        if self.worker_info is not None:
            with suppress(TypeError):  # a list, say
                _lingering[id(self.code.dataset)] = self.code.dataset
        self.code, self.worker_info, self.generators = UserCode(None, None, None), None, ()
        self.reseeder = self.unseen = None
        self.on_release()


def _plan(code: UserCode, copies: int, may_defer: bool = False) -> CopyPlan:
    return CopyPlan(code._asdict(), isinstance(code.dataset, IterableDataset), copies, may_defer)


def _reseeder(plan: CopyPlan, generators: Sequence[Any]) -> Reseeder:
    return Reseeder(list(generators), list(map(format_path, plan.generator_paths)))


def inline_scope(code: UserCode, seeded: bool) -> Scope:
    """Returns the scope for num_workers=0: the dataset itself, and generators if it is seeded."""
    scope = Scope(code, has_own_thread=False)
    if not seeded and not isinstance(code.dataset, IterableDataset):
        return scope
    plan = _plan(code, copies=0)
    scope.generators = list(plan.generators)  # a stream's replay needs their states
    if seeded:
        patch_random_functions()
        patch_libraries()
        Variables(plan)  # which adds the generators in globals, closures and classes
        scope.borrowed = plan.generators[len(scope.generators) :]
        scope.streams, scope.reseeder = Streams(0), _reseeder(plan, plan.generators)
        scope.on_release = weakref.finalize(scope, scope.reseeder.restore)
    return scope


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, whose full passes would each walk the whole dataset."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def isolated_scopes(
    code: UserCode, count: int, base_seed: int, deep: bool, seeded: bool
) -> tuple[list[Scope], MutationDetector | None]:
    """Returns a scope for each worker, seeded as torch's are, and a detector for shared data."""
    patch_torch_for_workers()
    patch_libraries()
    if len(_lingering) >= _MOST_LINGERING:
        _lingering.clear()
        gc.collect()
    scopes, detector = [], MutationDetector()
    for number in range(count):
        if deep or not number:
            # A deep copy still shares its functions, and so is planned for their variables.
            source = _deep_copy(code) if deep else code
            plan = _plan_for_workers(source, count, seeded)
            if deep:
                plan.bulk.clear()
            variables = Variables(plan)
        scope = _worker_scope(source, plan, variables, detector)
        scope.reseeder = _reseeder(plan, scope.generators) if seeded else None
        scope.streams = Streams(base_seed + number, torch_worker._generate_state(base_seed, number))
        scope.worker_info = _worker_info(scope, number, count, base_seed + number)
        scopes.append(scope)
    warn_of_shared_state(plan, variables, count)
    detector.cover(plan, variables)
    for scope in scopes:
        scope.unseen = detector.unseen
    return scopes, detector


def _plan_for_workers(code: UserCode, count: int, seeded: bool) -> CopyPlan:
    plan = _plan(code, count, may_defer=not (seeded and code.worker_init_fn))
    if seeded and plan.deferred:  # `seed=` has to know every generator from the start
        whole = _plan(code, count)
        return plan if len(whole.generators) == len(plan.generators) else whole
    return plan


def _worker_scope(
    code: UserCode, plan: CopyPlan, variables: Variables, detector: MutationDetector
) -> Scope:
    suffix = f"@{next(_worker_numbers)}"
    with torch.inference_mode(False):  # or a worker could not edit its own tensors
        clones = WorkerCopy(plan, suffix, detector.add)
    scope = Scope(UserCode(*(clones[part] for part in code)), has_own_thread=True)
    overrides = scope.overrides = Overrides(suffix)
    scope.on_release = weakref.finalize(scope, _release, clones, overrides)
    scope.on_release.atexit = False  # a worker may still be running
    for variable in variables.private:
        own = WorkerSys() if variable.value is sys else clones[variable.value]
        value = () if own is MISSING else (own,)
        if type(variable.home) is dict:
            overrides.set_global(variable.home, variable.name, *value, module=variable.module)
        elif isinstance(variable.home, type):
            is_assigned = bool(variable.uses)
            overrides.set_class_attribute(
                variable.home, variable.name, *value, is_assigned=is_assigned
            )
    scope.generators = [clones[generator] for generator in plan.generators]
    scope.handles = [format_path(path) for path, _ in plan.handles]
    scope.method_caches = plan.method_caches
    return scope


def _release(clones: WorkerCopy, overrides: Overrides) -> None:
    release_process_state(overrides.values)
    overrides.remove()
    clones.release()


def _deep_copy(code: UserCode) -> UserCode:
    try:
        return copy.deepcopy(code)
    except Exception as error:
        error.add_note(
            'isolation="deep" copies the dataset, collate_fn and worker_init_fn with '
            'copy.deepcopy. Open files and connections lazily, or use isolation="auto".'
        )
        raise


def _worker_info(scope: Scope, number: int, count: int, seed: int) -> Any:
    fields = {"id": number, "num_workers": count, "seed": seed, "dataset": scope.code.dataset}
    if hasattr(torch_worker, "_RNG"):  # from torch 2.14 on
        fields |= {"worker_method": "thread", "rng": scope.streams}
    return torch_worker.WorkerInfo(**fields)
