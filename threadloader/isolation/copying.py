"""Builds one worker's copies of objects, keeping the references between them."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import torch

from ..patching.diverting import proxy_for
from . import kinds
from .kinds import ATOMS
from .loans import Loan
from .memory import Arena, Memory
from .states import State

_SWEEP_OBJECTS = 1024  # copies of records from which the unchanged ones are dropped
_BYTES_PER_OBJECT = 16 << 10  # that count as one more


class Copier:
    """`copier[original]` is the copy of an object, made when it is first asked for.

    The copy of a record is dropped once it is out of use, unless it has been changed.
    """

    def __init__(self, state_of: Callable[[Any], State | None]) -> None:
        self.is_in_record = False
        self.mappings: dict[Arena, np.ndarray] = {}
        self._state_of = state_of
        self._clones: dict[int, Any] = {}  # by the original's id
        self._states: dict[int, State] = {}  # by the clone's id
        self._lock = threading.RLock()  # a worker may have threads of its own
        self._fills: deque[Any] = deque()
        self._hashing_fills: deque[Any] = deque()
        self._unfilled: dict[int, list[list[Any]]] = {}  # the entries of those, by the shell's id
        self._is_completing = False
        self._records: list[State] = []
        self._weight, self._sweep_at = 0, _SWEEP_OBJECTS
        self._loans: list[Loan] = []

    def __getitem__(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        with self._lock:
            clone = self.shell(value)
            if self._fills or self._hashing_fills:
                self.finish()
            return clone

    def record(self, value: Any) -> Any:
        """The same for an item of a long container."""
        if type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value))):
            return value
        with self._lock:
            if self._weight > self._sweep_at and not self.is_in_record:
                self._sweep()
            before, self.is_in_record = self.is_in_record, True
            try:
                return self[value]
            finally:
                self.is_in_record = before

    def shell(self, value: Any) -> Any:
        """Returns the copy, which may be empty until `finish`."""
        if type(value) in ATOMS:
            return value
        key = id(value)
        if key in self._clones:
            clone = self._clones[key]
            if self._is_completing:  # it may be waiting in an outer queue
                for entry in self._unfilled.get(id(clone), ()):
                    self._queue(entry)
            return clone
        if key in self._states:
            return value
        if (proxy := proxy_for(value)) is not value:
            return proxy
        if (state := self._state_for(value)) is None:
            return self._shared(value)
        if torch.is_inference_mode_enabled():  # or the worker could not edit its own tensors
            with torch.inference_mode(False):
                clone = state.build(self)
        else:
            clone = state.build(self)
        if clone is not value or not self.is_in_record:
            self._clones[key], self._states[id(clone)] = clone, state
            if self.is_in_record:
                self._records.append(state)
                self._weight += 1
        return clone

    def later(self, fill: Callable[[Any, Any], object], clone: Any, hashes: bool = False) -> None:
        """Has a shell filled by `finish`. Hashing a key may need its attributes, and so is last."""
        entry = [fill, clone, hashes]
        self._unfilled.setdefault(id(clone), []).append(entry)
        self._queue(entry)

    def _queue(self, entry: list[Any]) -> None:
        (self._hashing_fills if entry[2] else self._fills).append(entry)

    def _fill(self, entry: list[Any]) -> None:
        fill, entry[0], clone = entry[0], None, entry[1]
        if fill is not None:
            if not any(each[0] for each in self._unfilled[id(clone)]):
                del self._unfilled[id(clone)]
            fill(clone, self)

    def finish(self) -> None:
        while queue := self._fills or self._hashing_fills:
            self._fill(queue.popleft())

    def complete(self, values: Iterable[Any]) -> list[Any]:
        """Returns filled copies. Other shells go on waiting, or the calls would nest deeply."""
        outer = self._fills, self._hashing_fills, self._is_completing
        self._fills, self._hashing_fills, self._is_completing = deque(), deque(), True
        try:
            clones = [self.shell(value) for value in values]
            self.finish()
            return clones
        finally:
            self._fills, self._hashing_fills, self._is_completing = outer

    def key(self, value: Any) -> Any:
        """A copy that is complete enough to be hashed."""
        clone = self.shell(value)
        while self._fills and type(value) not in ATOMS:
            self._fill(self._fills.popleft())
        return clone

    def version_of(self, value: Any) -> Any:
        """The copy if there is one by now, or else the object itself."""
        return self._clones.get(id(value), value)

    def original_of(self, value: Any) -> Any:
        state = self._states.get(id(value))
        return value if state is None else state.original

    def replace(self, old: Any, new: Any) -> None:
        """Makes `new` the copy in place of `old`."""
        if state := self._states.pop(id(old), None):
            self._clones[id(state.original)], self._states[id(new)] = new, state

    def add_weight(self, size: int) -> None:
        self._weight += self.is_in_record * size // _BYTES_PER_OBJECT

    def settle(self) -> None:
        """Call between batches."""
        for loan in self._loans:
            loan.settle()

    def _sweep(self) -> None:
        """Holders come before what they hold, and so let go of it in time."""
        clones, states, kept = self._clones, self._states, []
        for state in self._records:
            key = id(state.original)
            if sys.getrefcount(clones[key]) > 2 or state.is_in_use():  # the dict, and the argument
                kept.append(state)
            elif self._can_drop(state, clones[key]):
                del states[id(clones.pop(key))]
        self._records, self._weight = kept, 0
        self._sweep_at = max(_SWEEP_OBJECTS, len(kept))

    def _can_drop(self, state: State, clone: Any) -> bool:
        is_observed = weakref.getweakrefcount(clone) or hasattr(type(clone), "__del__")
        return not is_observed and state.describes(clone, self.version_of)

    # What a state may ask for. Here, whatever cannot be copied is used as it is.

    def _state_for(self, value: Any) -> State | None:
        return self._state_of(value)

    def _shared(self, value: Any) -> Any:
        return value

    def borrow(self, memory: Memory) -> Any:
        memory.was_read = True
        return memory

    def code_and_globals(self, function: Any) -> tuple[Any, dict[str, Any]]:
        return function.__code__, function.__globals__

    def closing(self, connection: Any) -> Any:
        return connection

    def shares_locks(self) -> bool:
        return True

    def name_of(self, value: Any) -> str:
        return kinds.package_of(type(value))

    def take_turns(self, cause: str) -> None:
        pass

    def refused(self, original: Any, stand_in: Any) -> Any:
        return original

    def refuse(self, message: str) -> NoReturn:
        raise RuntimeError(message)
