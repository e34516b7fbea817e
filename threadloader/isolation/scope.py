"""All that a worker would have to itself if it were a process."""

import contextvars
import copy
import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker as torch_worker

from .copying import Copy
from .current import current
from .generators import reseed
from .hazards import warn_of_shared_state
from .helper_threads import dismiss
from .library_patches import patch_libraries
from .random_patches import patch_random_functions
from .streams import Streams, derive_seed
from .survey import Survey, spell
from .thread_count import set_own_thread_count
from .torch_patches import patch_torch_for_workers
from .watch import Watch

ISOLATIONS = ("auto", "deep", "none")

# Copies that outlive their worker, as those with a reference cycle do, by id. Python may not
# collect them for many epochs, and they hold memory and open files.
_lingering: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_MOST_LINGERING = 8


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
        self.copy: Copy | None = None
        self.method_caches: dict[Any, int] = {}
        self._helpers: dict[int, dict[str, Any]] = {}
        self._has_own_thread = has_own_thread
        self._grad_enabled = torch.is_grad_enabled()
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
        with self.streams.active() if self.streams else nullcontext():
            yield

    def restart_randomness(self, seed: int) -> None:
        """Makes every draw from here on a function of `seed`."""
        assert self.streams is not None
        self.streams.restart(seed)
        for number, generator in enumerate(self.generators):
            reseed(generator, derive_seed(seed, number))

    def release(self) -> None:
        """Lets go of the copy, so that what it opened closes on the thread that opened it."""
        if self.worker_info is not None and current.worker_info is self.worker_info:
            current.worker_info = current.helpers = None
        dismiss(self._helpers)
        for cache, size in self.method_caches.items():
            if cache.cache_info().currsize > size:  # its keys would keep every epoch's copies
                cache.cache_clear()
        if self.worker_info is not None:
            with suppress(TypeError):  # a list, say
                _lingering[id(self.code.dataset)] = self.code.dataset
        self.code, self.worker_info, self.generators = UserCode(None, None, None), None, ()
        self.copy = None


def _survey(code: UserCode, copies: int = 1) -> Survey:
    return Survey(code._asdict(), isinstance(code.dataset, IterableDataset), copies)


def inline_scope(code: UserCode, seeded: bool) -> Scope:
    """Without workers: the dataset itself, and for `seed=` random streams of its own."""
    scope = Scope(code, has_own_thread=False)
    if seeded:
        patch_random_functions()
        patch_libraries()
        scope.streams = Streams(0)
    if seeded or isinstance(code.dataset, IterableDataset):  # whose replay needs their states
        scope.generators = _survey(code).generators
    return scope


def isolated_scopes(
    code: UserCode, count: int, base_seed: int, deep: bool
) -> tuple[list[Scope], Watch | None]:
    """A scope for each worker, seeded as torch seeds its processes, and a watch on the rest."""
    patch_torch_for_workers()
    patch_libraries()
    if len(_lingering) >= _MOST_LINGERING:
        _lingering.clear()
        gc.collect()
    survey = _survey(code, count)
    scopes = []
    for number in range(count):
        if deep:
            own_code, generators = _deep_copy(code, survey.generators)
            scope = Scope(own_code, has_own_thread=True)
        else:
            with torch.inference_mode(False):  # or a worker could not edit its own tensors
                twins = Copy(survey)
            generators = [twins[generator] for generator in survey.generators]
            scope = Scope(UserCode(*(twins[part] for part in code)), has_own_thread=True)
            scope.copy = twins
            scope.handles = [spell(path) for path, _ in survey.handles]
        scope.generators, scope.method_caches = generators, survey.method_caches
        scope.streams = Streams(base_seed + number, torch_worker._generate_state(base_seed, number))
        scope.worker_info = _worker_info(scope, number, count, base_seed + number)
        scopes.append(scope)
    if deep:
        return scopes, None
    warn_of_shared_state(survey, count)
    return scopes, Watch(survey)


def _deep_copy(code: UserCode, generators: list[Any]) -> tuple[UserCode, list[Any]]:
    try:
        return copy.deepcopy((code, generators))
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
