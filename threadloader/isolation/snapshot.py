"""The program as it is when workers start: the states of all that their code is likely to reach.

It is taken once for all workers, nearest objects first. What lies beyond it is read from the
running program when a worker first comes to it, and a sample of that is watched for edits.
"""

import math
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

from ..patching.diverting import proxy_for, rebind_in_class
from . import arrays, classes, kinds, sharing
from .bytecode import names_in
from .capture import is_shared, state_of
from .functions import Cell, Function
from .generators import is_generator
from .kinds import ATOMS
from .libraries import is_exempt, is_installed, is_listed
from .paths import ObjectPath, format_path
from .random_patches import HIDDEN_GENERATOR
from .states import Budget, Long, State, is_heavy
from .trees import Tree

# The walk's queues, in the order of their turns, with the number of objects that each may take.
_DATA, _OWN_CODE, _INSTALLED_CODE, _RECORDS = range(4)
_ALLOWANCES = 200_000, 50_000, 6_000, 20_000
_MOST_NUMBERED = (
    2048  # `seed=` numbers the generators in no longer container, unless it has datasets
)
_SPOT_CHECKS = 8  # before each batch


class Snapshot:
    def __init__(
        self,
        roots: Mapping[str, Any],
        copies: int = 0,
        *,
        frozen_bytes: float | None = None,
        variables: bool = False,
        numbered: bool = False,
    ) -> None:
        """Walks the objects in `roots`, which are given by name.

        Args:
            copies: the number of workers. With 0 it only looks, and freezes nothing.
            frozen_bytes: how much memory it may copy. If infinite, so are all other limits.
            variables: whether to go on into globals, closures and classes.
            numbered: whether the order of `generators` matters.
        """
        limit = () if frozen_bytes is None else (frozen_bytes,)
        self.budget = Budget(copies, *limit) if copies else Budget(1, 0)
        self.live = Budget(copies or 1, 0)
        self.live.memories = self.budget.memories
        self.states: dict[int, State | None] = {}
        self.seen: dict[int, Any] = {}
        self.paths: dict[int, ObjectPath] = {}
        self.generators: list[Any] = []  # saved states rely on this order
        self.reaches_shared = False  # whether it holds anything that was passed to `shared`
        self.data_generators = 0  # how many of them are not in variables
        self.holders: dict[int, list[tuple[Any, Any]]] = {}  # of generators and their tuples
        self.class_variables: set[str] = set()  # the names of the classes' data attributes
        self.additions: list[tuple[Any, list[Any]]] = []  # to containers, by workers' imports
        self._globals: dict[int, dict[str, Any]] = {}
        self._members: dict[int, dict[str, Any]] = {}
        self._has_variables, self._is_numbered = variables, numbered
        self._allowances = [math.inf if frozen_bytes == math.inf else each for each in _ALLOWANCES]
        self._queues = [deque[Any]() for _ in _ALLOWANCES]
        self._mentioned: dict[str, None] = {}
        self._modules: list[types.ModuleType] = []  # those that the walk has reached
        self._numbered: list[Long] = []
        self._records: dict[Long, list[State]] = {}  # the states in each long container
        self._partial: set[Long] = set()
        self._checks = 0
        for name, value in roots.items():
            self._add(_DATA, (name,), value)
        if variables and copies:
            self._freeze_modules()
        self._walk()
        for state in self._numbered if self.generators else ():
            state.is_eager = True  # so that each generator has a plain holder
        self._watched = list(self._unfrozen())

    def state_of(self, value: Any) -> State | None:
        if id(value) in self.states:
            return self.states[id(value)]
        if type(value) in (dict, list) and not is_shared(value):
            return Tree(value, self.live)
        return state_of(value, self.live)

    def globals_of(self, names: dict[str, Any]) -> dict[str, Any]:
        """A module's variables, as they were at the start or else when they were first needed."""
        if id(names) not in self._globals:
            self.seen[id(names)] = names
            self._globals.setdefault(id(names), names.copy())
        return self._globals[id(names)]

    def members_of(self, kind: type) -> dict[str, Any]:
        if id(kind) not in self._members:
            self.seen[id(kind)] = kind
            members = self._members.setdefault(id(kind), classes.members_of(kind))
            self.class_variables |= {name for name in members if classes.is_data(members[name])}
        return self._members[id(kind)]

    def name_of(self, value: Any) -> str | None:
        return format_path(self.paths[id(value)]) if id(value) in self.paths else None

    def edited(self, thoroughly: bool = False) -> str | None:
        """Names data that workers read from the running program, and that it has changed since."""
        watched, self._checks = self._watched, self._checks + _SPOT_CHECKS
        if not thoroughly and len(watched) > _SPOT_CHECKS:
            places = range(self._checks, self._checks + _SPOT_CHECKS)
            watched = [watched[place * 7919 % len(watched)] for place in places]
        for source, state, named in watched:
            if source.was_read and state.has_changed():
                return self.name_of(named)
        return None

    def _unfrozen(self) -> Iterator[tuple[Any, State, Any]]:
        self._partial.update(entry[3] for queue in self._queues for entry in queue if entry[3])
        for container in self._partial:
            yield from ((container, x, container.original) for x in self._records[container])
        for state in self.states.values():
            if isinstance(state, arrays.Array | arrays.Tensor) and not state.memory.is_frozen:
                yield state.memory, state, state.original

    def _freeze_modules(self) -> None:
        """Takes what the walk may not lead to: the variables of the program's own modules, and any
        threading.local, which a worker could not read later."""
        own, local = _survey_modules(len(sys.modules), id(next(reversed(sys.modules.values()))))
        for names in own:
            self.globals_of(names)
        for names in (*own, *local):
            for key, value in list(names.items()):
                if issubclass(type(value), threading.local):
                    self._add(_OWN_CODE, (f"{names.get('__name__')}.{key}",), value)

    def _add(self, queue: int, path: ObjectPath, value: Any, container: Long | None = None) -> None:
        if type(value) not in ATOMS and id(value) not in self.states:
            self._queues[queue].append((queue, path, value, container))

    def _walk(self) -> None:
        numbers = range(len(self._queues))
        while True:
            number = next((n for n in numbers if self._queues[n] and self._allowances[n] > 0), None)
            if number is None:
                return
            entry = self._queues[number].popleft()
            if id(entry[2]) not in self.states and proxy_for(entry[2]) is entry[2]:
                self._allowances[number] -= 1
                self._visit(*entry)

    def _visit(self, queue: int, path: ObjectPath, value: Any, container: Long | None) -> None:
        kind, state = type(value), state_of(value, self.budget)
        self.states[id(value)], self.seen[id(value)], self.paths[id(value)] = state, value, path
        self.reaches_shared |= id(value) in sharing.objects
        if self._has_variables and id(value) not in sharing.objects:
            if issubclass(kind, type):
                self._visit_class(value)
            elif issubclass(kind, types.ModuleType):
                self._visit_module(value)
            elif id(kind) not in self.states:
                self._add(_OWN_CODE, (kind.__name__,), kind)
        if state is None:
            return
        if container:
            self._records[container].append(state)
        if is_generator(value) and value is not HIDDEN_GENERATOR:
            self.generators.append(value)
            self.data_generators += queue == _DATA
        if isinstance(state, Long):
            self._visit_long(queue, path, state)
        elif isinstance(state, Function):
            self._visit_function(queue, path, state)
        else:
            for pattern, key, part in state.parts():
                if type(part) not in ATOMS:
                    self._add(queue, (path, pattern, key), part, container)
                    self._note_holder(value, key, part)

    def _note_holder(self, holder: Any, key: Any, part: Any) -> None:
        if self._is_numbered and is_generator(part[0] if type(part) is tuple and part else part):
            self.holders.setdefault(id(part), []).append((holder, key))

    def _visit_long(self, queue: int, path: ObjectPath, state: Long) -> None:
        items: Any = state.items
        values: Any = items.values() if isinstance(items, dict) else items
        keys: Any = items if isinstance(items, dict) else range(len(items))
        first, step, container = next(iter(values)), 1, None
        has_generators = issubclass(type(first), Dataset) or is_generator(first)
        if self._is_numbered and (has_generators or len(items) <= _MOST_NUMBERED):
            self._numbered.append(state)
        elif self.budget.is_live or isinstance(items, set):
            return
        else:
            queue, container, self._records[state] = _RECORDS, state, []
            room = self._allowances[_RECORDS] - len(self._queues[_RECORDS])
            if is_heavy(values, room):  # only a sample, to be watched
                step = math.ceil(len(items) / 64)
                self._partial.add(state)
        is_list = isinstance(items, list | tuple)
        spread = [
            each[::step] if is_list else islice(each, 0, None, step) for each in (keys, values)
        ]
        for key, item in zip(*spread, strict=True):
            self._add(queue, (path, "[{!r}]", key), item, container)
            self._note_holder(state.original, key, item)

    def _visit_function(self, queue: int, path: ObjectPath, state: Function) -> None:
        function = state.original
        later = _INSTALLED_CODE if is_installed(function.__code__.co_filename) else _OWN_CODE
        for pattern, key, part in state.parts():
            held = Cell(part, self.budget).value if type(part) is types.CellType else None
            if type(held) is types.FunctionType or is_generator(held):
                self._add(queue, (path, pattern, key), held)
                self._note_holder(part, None, held)
            if self._has_variables:
                self._add(max(later * (queue != _DATA), _OWN_CODE), (path, pattern, key), part)
        module = function.__globals__.get("__name__")
        if not self._has_variables or is_exempt(module):
            return
        frozen, mentioned = self.globals_of(function.__globals__), names_in(function.__code__)
        reads_any = "globals" in mentioned or "eval" in mentioned
        for name in [*mentioned, *frozen] if reads_any else mentioned:
            if name in frozen and name != "__builtins__":
                self._add(later, (f"the global {name} of {module}",), frozen[name])
                self._note_holder(function.__globals__, name, frozen[name])
            elif name in sys.modules:  # an import inside the function
                self._add(later, (name,), sys.modules[name])
            elif (sibling := f"{frozen.get('__package__')}.{name}") in sys.modules:
                self._add(later, (sibling,), sys.modules[sibling])
        new = [name for name in mentioned if name not in self._mentioned]
        self._mentioned.update(dict.fromkeys(new))
        for each in self._modules if new else ():
            self._add_attributes(each, new)

    def _visit_module(self, module: types.ModuleType) -> None:
        names = kinds.instance_dict(module)
        if not is_exempt(names.get("__name__")):
            self._modules.append(module)
            is_small = len(names) < 100 and not is_installed(str(names.get("__file__")))
            data = (name for name, x in names.items() if name[:2] != "__" and not callable(x))
            self._add_attributes(module, [*self._mentioned, *(data if is_small else ())])

    def _add_attributes(self, module: types.ModuleType, names: list[str]) -> None:
        frozen = self.globals_of(kinds.instance_dict(module))
        queue = _INSTALLED_CODE if is_installed(str(frozen.get("__file__"))) else _OWN_CODE
        for name in filter(frozen.__contains__, names):
            if name[:2] != "__":
                self._add(queue, (f"{frozen.get('__name__')}.{name}",), frozen[name])

    def _visit_class(self, kind: type) -> None:
        for base in (*kind.__bases__, type(kind)):
            self._add(_OWN_CODE, (base.__name__,), base)
        if not has_variables(kind):
            return
        rebind_in_class(kind)
        file = kinds.instance_dict(sys.modules.get(kind.__module__)).get("__file__")
        queue = _INSTALLED_CODE if is_installed(str(file)) else _OWN_CODE
        for name, member in (*self.members_of(kind).items(), *classes.enum_attributes(kind)):
            self._add(queue, (f"{kind.__name__}.{name}",), member)
            self._note_holder(None, name, member)


@lru_cache(maxsize=1)
def _survey_modules(*version: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The dicts of the program's own modules, and of installed ones that have a threading.local."""
    own, local = [], []
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and not is_listed(name):
            names = kinds.instance_dict(module)
            if name == "__main__" or not is_installed(str(names.get("__file__", "site-packages"))):
                own.append(names)
            elif any(issubclass(x, threading.local) for x in set(map(type, list(names.values())))):
                local.append(names)
    return own, local


def has_variables(kind: type) -> bool:
    """Whether workers get their own versions of the class's own methods and attributes."""
    is_shared = id(kind) in sharing.objects or is_exempt(kind.__module__)
    return not (is_shared or kinds.is_compiled(kind))
