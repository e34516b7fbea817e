"""All that a worker would have to itself if it were a process."""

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

from .copying import Copy
from .current import current
from .generators import set_state, state_of
from .hazards import warn_of_shared_state
from .helper_threads import dismiss
from .library_patches import patch_libraries
from .overrides import Overrides
from .process_state import WorkerSys, release_process_state
from .random_patches import patch_random_functions
from .reseeding import Reseeder
from .sharing import MISSING
from .streams import Streams
from .survey import Survey, spell
from .thread_count import set_own_thread_count
from .torch_patches import patch_torch_for_workers
from .variables import Variables
from .watch import Watch

ISOLATIONS = ("auto", "deep", "none")

# Copies that outlive their worker, as those with a reference cycle do, by id. Python may not
# collect them for many epochs, and they hold memory and open files.
_lingering: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_MOST_LINGERING = 8
_worker_numbers = itertools.count()  # through the program's life


class UserCode(NamedTuple):
    dataset: Any
    collate_fn: Any
    worker_init_fn: Any


class Scope:
    """As it is, this shares everything and patches nothing."""

    def __init__(self, code: UserCode, has_own_thread: bool) -> None:
        self.code = code
        self.streams: Streams | None = None
        self.worker_info: Any = None
        self.generators: Sequence[Any] = ()  # those that the user's objects own
        self.handles: list[str] = []  # the names of what was open before the loader started
        self.method_caches: dict[Any, int] = {}
        self.reseeder: Reseeder | None = None
        self.overrides: Overrides | None = None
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
            yield

    def restart_randomness(self, seed: int) -> None:
        """Makes every draw from here on a function of `seed`."""
        assert self.streams is not None and self.reseeder is not None
        self.streams.restart(seed)
        self.reseeder.restart(seed)

    def prepare_reseeding(self) -> None:
        """For `seed=`. Call it once on the worker, after worker_init_fn."""
        if self.reseeder is None:
            return
        has_init = self.worker_info is not None and self.code.worker_init_fn is not None
        if has_init or self.reseeder.has_many:
            variables = self.overrides.current_values() if self.overrides else {}
            borrowed = {str(id(generator)): generator for generator in self.borrowed}
            survey = Survey(self.code._asdict() | variables | borrowed, False, copies=0)
            if has_init:
                # A stream is seeded once for each worker, as worker_init_fn has just done.
                is_stream = isinstance(self.code.dataset, IterableDataset)
                self.reseeder.adopt(survey, unseeded_only=is_stream)
            if self.reseeder.has_many:
                self.reseeder.make_lazy(survey)
                self._contexts.enter_context(self.reseeder.operator_hook())

    def release(self) -> None:
        """Lets go of the copy, so that what it opened closes on the thread that opened it."""
        if self.worker_info is not None and current.worker_info is self.worker_info:
            current.worker_info = current.helpers = current.overrides = None
        dismiss(self._helpers)
        for cache, size in self.method_caches.items():
            if cache.cache_info().currsize > size:  # its keys would keep every epoch's copies
                cache.cache_clear()
        if self.worker_info is not None:
            with suppress(TypeError):  # a list, say
                _lingering[id(self.code.dataset)] = self.code.dataset
        self.code, self.worker_info, self.generators = UserCode(None, None, None), None, ()
        self.reseeder = None
        self.on_release()


def _survey(code: UserCode, copies: int, may_defer: bool = False) -> Survey:
    return Survey(code._asdict(), isinstance(code.dataset, IterableDataset), copies, may_defer)


def _reseeder(survey: Survey, generators: Sequence[Any]) -> Reseeder:
    return Reseeder(list(generators), list(map(spell, survey.generator_paths)))


def inline_scope(code: UserCode, seeded: bool) -> Scope:
    """Without workers: the dataset itself, and for `seed=` random streams of its own."""
    scope = Scope(code, has_own_thread=False)
    if not seeded and not isinstance(code.dataset, IterableDataset):
        return scope
    survey = _survey(code, copies=0)
    scope.generators = list(survey.generators)  # a stream's replay needs their states
    if seeded:
        patch_random_functions()
        patch_libraries()
        Variables(survey)  # which adds the generators in globals, closures and classes
        scope.borrowed = survey.generators[len(scope.generators) :]
        scope.streams, scope.reseeder = Streams(0), _reseeder(survey, survey.generators)
        scope.on_release = weakref.finalize(scope, scope.reseeder.restore)
    return scope


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Making many objects sets off full collections, each of which walks the whole dataset."""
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
) -> tuple[list[Scope], Watch | None]:
    """A scope for each worker, seeded as torch seeds its processes, and a watch on the rest."""
    patch_torch_for_workers()
    patch_libraries()
    if len(_lingering) >= _MOST_LINGERING:
        _lingering.clear()
        gc.collect()
    scopes, watch = [], Watch()
    for number in range(count):
        if deep or not number:
            # A deep copy still shares its functions, and so is surveyed for their variables.
            source = _deep_copy(code) if deep else code
            survey = _survey_for_workers(source, count, seeded)
            if deep:
                survey.bulk.clear()
            variables = Variables(survey)
        scope = _worker_scope(source, survey, variables, watch)
        scope.reseeder = _reseeder(survey, scope.generators) if seeded else None
        scope.streams = Streams(base_seed + number, torch_worker._generate_state(base_seed, number))
        scope.worker_info = _worker_info(scope, number, count, base_seed + number)
        scopes.append(scope)
    warn_of_shared_state(survey, variables, count)
    watch.cover(survey, variables)
    return scopes, watch


def _survey_for_workers(code: UserCode, count: int, seeded: bool) -> Survey:
    survey = _survey(code, count, may_defer=not (seeded and code.worker_init_fn))
    if seeded and survey.deferred:  # `seed=` has to know every generator from the start
        whole = _survey(code, count)
        return survey if len(whole.generators) == len(survey.generators) else whole
    return survey


def _worker_scope(code: UserCode, survey: Survey, variables: Variables, watch: Watch) -> Scope:
    suffix = f"@{next(_worker_numbers)}"
    with torch.inference_mode(False):  # or a worker could not edit its own tensors
        twins = Copy(survey, suffix, watch.add)
    scope = Scope(UserCode(*(twins[part] for part in code)), has_own_thread=True)
    overrides = scope.overrides = Overrides(suffix)
    scope.on_release = weakref.finalize(scope, _release, twins, overrides)
    scope.on_release.atexit = False  # a worker may still be running
    for variable in variables.private:
        own = WorkerSys() if variable.value is sys else twins[variable.value]
        value = () if own is MISSING else (own,)
        if type(variable.home) is dict:
            overrides.set_global(variable.home, variable.name, *value, module=variable.module)
        elif isinstance(variable.home, type):
            is_assigned = bool(variable.uses)
            overrides.set_class_attribute(
                variable.home, variable.name, *value, is_assigned=is_assigned
            )
    scope.generators = [twins[generator] for generator in survey.generators]
    scope.handles = [spell(path) for path, _ in survey.handles]
    scope.method_caches = survey.method_caches
    return scope


def _release(twins: Copy, overrides: Overrides) -> None:
    release_process_state(overrides.values)
    overrides.remove()
    twins.release()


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
