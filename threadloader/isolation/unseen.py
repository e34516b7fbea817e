"""Watches a worker's first calls for code of the user's that the bytecode did not lead to.

Such code is reached by a computed name, through a library's registry, or in a module that is first
imported on a worker. It runs as it is, so its variables stay shared. They are checked for changes.
"""

import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from .bytecode import nested_code
from .checksums import full_checksum, spot_checksum
from .plan import CopyPlan
from .user_code import is_user_file
from .variables import Variables

_MOST_REPEATS = 1000  # calls in a row that reach no new code. Tracing is slow, so it then ends.
_MOST_FUNCTIONS = 32
_DEPTH = 16


class UnseenCode:
    def __init__(self, variables: Variables) -> None:
        private = {each.name for each in variables.private if type(each.home) is dict}
        codes = (code for each in variables.functions for code in nested_code(each.__code__))
        private.add("globals")  # which looks up names that cannot be replaced
        # Workers should run clones of the others.
        self._known = {code for code in codes if private.isdisjoint(code.co_names)}
        self._functions_left = _MOST_FUNCTIONS
        self._states: dict[tuple[int, str], tuple[Callable[[], object], object]] = {}
        self._lock = threading.RLock()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Traces the worker's calls within the block, unless a debugger or coverage tool does."""
        repeats, passed = 0, set[int]()

        def on_call(frame: types.FrameType, *_: object) -> None:
            nonlocal repeats
            repeats += 1
            if repeats > _MOST_REPEATS:
                sys.settrace(None)
            elif id(frame.f_code) not in passed:
                repeats = 0
                passed.add(id(frame.f_code))
                if is_user_file(frame.f_code.co_filename):
                    self._meet(frame)

        tracer: Callable[..., Any] = on_call
        if sys.gettrace() is None:
            sys.settrace(tracer)
        try:
            yield
        finally:
            if sys.gettrace() is tracer:
                sys.settrace(None)

    def changed(self) -> list[str]:
        """The names of the globals that have changed since a worker first came to them."""
        states = self._states.copy().items()
        return [name for (_, name), (state, before) in states if state() != before]

    def _meet(self, frame: types.FrameType) -> None:
        code = frame.f_code
        is_clone = any("@" in name for each in nested_code(code) for name in each.co_names)
        if code in self._known or is_clone or _is_importing(frame):
            return
        with self._lock:  # so that no worker runs it before its variables are recorded
            if code not in self._known and self._functions_left:
                self._functions_left -= 1
                with suppress(Exception):  # another worker may be changing what it walks
                    self._record(code, frame.f_globals)
                self._known.add(code)

    def _record(self, code: types.CodeType, names: dict[str, Any]) -> None:
        cells = tuple(types.CellType() for _ in code.co_freevars)
        plan = CopyPlan({"": types.FunctionType(code, names, closure=cells)}, False, copies=0)
        found = {each.name for each in Variables(plan).private if each.home is names}
        if "globals" in code.co_names:
            found |= {each for each in code.co_consts if type(each) is str and each.isidentifier()}
        for name in sorted(found):
            if (id(names), name) not in self._states:
                is_large = CopyPlan({name: names.get(name)}, False, copies=0).bulk
                state = partial(_state_of, names, name, bool(is_large))
                self._states[id(names), name] = state, state()


def _is_importing(frame: types.FrameType | None) -> bool:
    """A module that is being imported is still setting up its variables."""
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None


def _state_of(names: dict[str, Any], name: str, is_large: bool) -> object:
    value = names.get(name)
    return id(value), spot_checksum(value, _DEPTH) if is_large else full_checksum(value)
