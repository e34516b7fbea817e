"""Builds each worker's private state: its view of the program, its generators and its info."""

import contextvars
import gc
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker as torch_worker

from ..patching import When, activate
from . import sharing
from .current import current
from .gate import Crew, Ticket
from .generators import set_state, state_of
from .helper_threads import detach
from .process_settings import (
    DIRECTORY,
    DTYPE,
    TRACING,
)
from .process_state import new_overrides, own_warning_filters, release_process_state
from .program import Program
from .reseeding import Reseeder
from .snapshot import Snapshot
from .streams import Streams
from .thread_count import set_own_thread_count

ISOLATIONS = ("auto", "deep", "none")


class UserCode(NamedTuple):
    """The user's objects that run on a worker."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any


_NO_CODE = UserCode(None, None, None)


class Scope:
    """A worker's state, here with the program's own objects. With a crew, it has a thread."""

    diverts_draws = True  # to `streams`, if it has them

    def __init__(self, code: UserCode = _NO_CODE, crew: Crew | None = None) -> None:
        self._code = code
        self._generators: Sequence[Any] = ()
        self.ticket = Ticket(crew) if crew else None
        self.streams: Streams | None = None
        self.reseeder: Reseeder | None = None
        self._contexts = ExitStack()  # those that the current thread has entered
        self._grad_enabled = torch.is_grad_enabled()
        self._variables = contextvars.copy_context()
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    @property
    def code(self) -> UserCode:
        return self._code

    @property
    def generators(self) -> Sequence[Any]:
        """Those that the user's objects own."""
        return self._generators

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Makes this the calling thread's state."""
        with ExitStack() as self._contexts:
            self._enter()
            if self.streams and self.diverts_draws:
                self._contexts.enter_context(self.streams.active())
            if self.reseeder:
                self._contexts.enter_context(self.reseeder.operator_hook())
            yield

    def _enter(self) -> None:
        if self.ticket:
            current.ticket = self.ticket
            set_own_thread_count(1)
            torch.set_grad_enabled(self._grad_enabled)
            if self._device is not None:
                torch.cuda.set_device(self._device)
            for variable, value in self._variables.items():
                variable.set(value)

    def start(self) -> None:
        """Call on the worker's thread and past the gate, before the user's code runs."""

    def restart_randomness(self, seed: int) -> None:
        """Makes every draw from here on a function of `seed`."""
        assert self.streams is not None and self.reseeder is not None
        self.streams.restart(seed)
        self.reseeder.restart(seed)

    def prepare_reseeding(self) -> None:
        """Finds the generators that `seed=` must cover. Call it once, after worker_init_fn."""

    def end_batch(self) -> None:
        pass

    def release(self) -> None:
        self._code, self._generators, self.reseeder = _NO_CODE, (), None


class FrozenScope(Scope):
    """For a worker that runs none of the user's code. It draws from its streams by name."""

    diverts_draws = False

    def __init__(self, code: UserCode, crew: Crew, seed: int) -> None:
        super().__init__(code, crew)
        self.streams = Streams(seed)


def _reseeder(snapshot: Snapshot, generators: Sequence[Any]) -> Reseeder:
    return Reseeder(list(generators), [str(snapshot.name_of(x)) for x in snapshot.generators])


class InlineScope(Scope):
    """For num_workers=0: the dataset itself, with generators of its own if it is seeded."""

    def __init__(self, code: UserCode, seeded: bool) -> None:
        super().__init__(code)
        self._borrowed: Sequence[Any] = ()  # generators that the program goes on drawing from
        if seeded:
            activate(When.DRAWS)
        elif not isinstance(code.dataset, IterableDataset):  # whose replay needs their states
            return
        self._found = found = Snapshot(code._asdict(), variables=seeded, numbered=True)
        self._generators = found.generators[: found.data_generators]
        if seeded:
            self._borrowed = found.generators[found.data_generators :]
            self.streams, self.reseeder = Streams(0), _reseeder(found, found.generators)
            self._restore = weakref.finalize(self, self.reseeder.restore)

    def _enter(self) -> None:
        for generator in self._borrowed:
            self._contexts.callback(set_state, generator, state_of(generator))

    def prepare_reseeding(self) -> None:
        if self.reseeder and self.reseeder.has_many:
            for generator in self._borrowed:
                self._found.holders.pop(id(generator), None)
            self.reseeder.make_lazy(self._found, lambda old, new: None)
            self._contexts.enter_context(self.reseeder.operator_hook())

    def release(self) -> None:
        if self.reseeder:
            self._restore()
        vars(self).pop("_found", None)
        super().release()


class _Leftovers:
    """Collects the workers' copies that are in reference cycles, once the last worker has ended."""

    def __init__(self, count: int) -> None:
        self._running = list(range(count))
        self._copies: list[weakref.ref[Any]] = []
        self._programs: list[Program] = []

    def add(self, program: Program) -> None:
        self._copies += program.release()
        self._programs.append(program)
        if self._running.pop() == 0:
            for generation in (1, 2):
                if any(each() is not None for each in self._copies):
                    gc.collect(generation)
            while self._programs:
                self._programs.pop().substitutes.descriptors.close()
            self._copies.clear()


class IsolatedScope(Scope):
    """What a forked worker has. Its copies are made on its own thread, as they are needed."""

    def __init__(
        self, code: UserCode, crew: Crew, snapshot: Snapshot, leftovers: _Leftovers, seeded: bool
    ) -> None:
        super().__init__(code, crew)
        assert self.ticket is not None
        self.info: dict[str, Any] = {}  # for torch's WorkerInfo, less the dataset
        self._program = Program(snapshot, self.ticket)
        self._overrides = new_overrides()
        self._helpers: dict[int, dict[str, Any]] = {}
        self._autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        self._is_seeded, self._is_copied, self._worker_info = seeded, False, None
        self._end = weakref.finalize(self, _end, self._program, self._overrides, leftovers)
        self._end.atexit = False  # a worker may still be running

    @property
    def code(self) -> UserCode:
        if not self._is_copied:
            self._code = UserCode(*(self._program[part] for part in self._code))
            self._is_copied = True
        return self._code

    @property
    def generators(self) -> Sequence[Any]:
        return [self._program[each] for each in self._program.snapshot.generators]

    def _enter(self) -> None:
        super()._enter()
        current.program, current.overrides = self._program, self._overrides
        current.worker_info, current.helpers = self._worker_info, self._helpers
        self._program.substitutes.start()
        torch.set_autocast_enabled("cpu", self._autocast[0])
        torch.set_autocast_dtype("cpu", self._autocast[1])
        self._contexts.enter_context(own_warning_filters())

    def start(self) -> None:
        if self._worker_info is None:
            info = torch_worker.WorkerInfo(**self.info, dataset=self.code.dataset)
            current.worker_info = self._worker_info = info  # type: ignore[assignment]
            if self._is_seeded:
                self.reseeder = _reseeder(self._program.snapshot, self.generators)
                self._program.on_generator = self.reseeder.add

    def prepare_reseeding(self) -> None:
        has_init = self.code.worker_init_fn is not None
        if self.reseeder and (has_init or self.reseeder.has_many):
            variables = {
                name: dict.fromkeys([name], value)
                for home in self._program.variables().values()
                for name, value in home.items()
                if name[:2] != "__" and has_init
            }
            found = Snapshot(self.code._asdict() | variables, numbered=True)
            if has_init:
                # A stream is seeded once for each worker, as worker_init_fn has just done.
                is_stream = isinstance(self.code.dataset, IterableDataset)
                self.reseeder.adopt(found, unseeded_only=is_stream)
            if self.reseeder.has_many:
                for each in variables.values():  # whose real holders the walk has not seen
                    found.holders.pop(id(*each.values()), None)
                self.reseeder.make_lazy(found, self._program.replace)
                self._contexts.enter_context(self.reseeder.operator_hook())

    def end_batch(self) -> None:
        self._program.settle()

    def release(self) -> None:
        """Drops the copies, so that what they opened closes on the thread that opened it."""
        if current.program is self._program:
            current.worker_info = current.helpers = current.overrides = current.program = None
        detach(self._helpers)
        super().release()
        self._worker_info = self._program.on_generator = None
        self._end()


def _end(program: Program, overrides: dict[Any, Any], leftovers: _Leftovers) -> None:
    release_process_state(overrides)
    leftovers.add(program)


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


def new_crew(runs_user_code: bool) -> Crew:
    activate(When.GATE)
    if not runs_user_code:
        return Crew([DIRECTORY])
    activate(When.WORKERS)
    return Crew([DIRECTORY, DTYPE, TRACING])


@_collector_paused()
def isolated_scopes(
    code: UserCode, crew: Crew, count: int, base_seed: int, deep: bool, seeded: bool
) -> tuple[list[Scope], Snapshot]:
    """Returns a scope for each worker, seeded as torch's are, and the snapshot that they copy."""
    sharing.forget_unused()
    numbered = seeded or isinstance(code.dataset, IterableDataset)
    frozen_bytes = math.inf if deep else None
    snapshot = Snapshot(
        code._asdict(), count, frozen_bytes=frozen_bytes, variables=True, numbered=numbered
    )
    scopes, leftovers = list[Scope](), _Leftovers(count)
    for number in range(count):
        scope = IsolatedScope(code, crew, snapshot, leftovers, seeded)
        scope.streams = Streams(base_seed + number, torch_worker._generate_state(base_seed, number))
        scope.info = {"id": number, "num_workers": count, "seed": base_seed + number}
        if hasattr(torch_worker, "_RNG"):  # from torch 2.14 on
            scope.info |= {"worker_method": "thread", "rng": scope.streams}
        scopes.append(scope)
    return scopes, snapshot
