"""Decides whether workers share the object in a global, closure or class variable, or copy it.

Fork copies everything, but on threads a shared list or counter is how workers report to the main
thread. So an object is copied if workers can read back what they write to it, and shared if they
only write to it, only read it, or guard it with a lock.
"""

import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from . import kinds, limits
from .bytecode import CALL, ITEM, Action, names_in
from .generators import is_generator
from .overrides import class_member
from .paths import ObjectPath
from .plan import CopyPlan
from .usage import Effect, Use, edits_its_arguments, effect_of, parameter_uses
from .user_code import is_user_class, is_user_function

MISSING: Any = object()  # the value of a variable that is not set

_ARRAYS = (np.ndarray, np.generic, torch.Tensor)
_CONSTANTS = kinds.ATOMS - {object}
_ITEMS_INSPECTED = 256
_SMALL_ARRAY_BYTES = 1 << 20


class SharingPolicy:
    """Judges variables one by one, and remembers what it has left shared."""

    def __init__(self, plan: CopyPlan, is_locked: Callable[[Any], bool]) -> None:
        """`is_locked(function)` tells whether that function uses a lock or an event."""
        self.edits_in_place = False  # whether any of the workers' code may
        self.report_lines: set[Any] = set()  # which write to something that workers never read
        self.objects: dict[int, Any] = {}  # all that were judged, whose methods may run
        # What stays shared, by id or name, for the warnings and the mutation detector.
        self.counters: dict[ObjectPath, None] = {}  # which workers both add to and read
        self.containers: dict[int, tuple[ObjectPath, Any]] = {}  # which workers may fill
        self.data: dict[int, tuple[ObjectPath, Any]] = {}  # which workers are expected only to read
        self._plan = plan
        self._is_locked = is_locked

    def is_private(
        self, path: ObjectPath, value: Any, uses: list[Use], owned: bool = False
    ) -> bool:
        """Whether each worker needs this variable to itself. Adds what to copy to the plan.

        `owned` is for an attribute that only its object's methods use.
        """
        is_plain = type(value) in (bool, int, float) or issubclass(type(value), kinds.CONTAINERS)
        if is_plain and _is_flat(value):
            uses = [u for u in uses if u.effect & Effect.WRITE or u.line not in self.report_lines]
        effect = effect_of(uses)
        writers = [use.function for use in uses if use.effect & Effect.WRITE]
        if is_plain and writers and all(map(self._is_locked, writers)):
            self.containers[id(value)] = path, value
            return False
        if effect & Effect.OBSERVE and (effect & Effect.REBIND or (owned and writers)):
            self._plan.add(path, value)
            return True
        if type(value) in kinds.ATOMS or value is MISSING:
            if effect & Effect.OBSERVE and effect & Effect.ACCUMULATE:
                self.counters[path] = None
            return bool(effect & Effect.OBSERVE and effect & Effect.OVERWRITE)
        return self._needs_copy(path, value, uses, effect)

    def _needs_copy(self, path: ObjectPath, value: Any, uses: list[Use], effect: Effect) -> bool:
        kind = type(value)
        self.objects[id(value)] = value
        if id(value) in self._plan.seen and id(value) in self._plan.copied:
            return effect != Effect.ACCUMULATE or kind not in kinds.CONTAINERS
        if kind in (types.MethodType, types.BuiltinMethodType):
            calls = [use._replace(steps=(value.__name__, *use.steps)) for use in uses]
            self._plan.add_method(path, value)
            return self.is_private(path, value.__self__, calls) or kind is types.MethodType
        if is_generator(value):
            return self._copy(path, value)
        if kinds.describe_handle(value):
            is_guarded = all(self._is_locked(use.function) for use in uses)
            return not (is_guarded and "sqlite" not in kind.__module__) and self._copy(path, value)
        if kind is itertools.count:
            if effect & Effect.OBSERVE:
                self.counters[path] = None
            return False
        if (
            is_user_class(kind)
            and not issubclass(kind, kinds.CONTAINERS)
            and _is_locked_or_write_only(value, uses)
        ):
            return False
        if (parts := _uses_by_part(value, uses)) is not None:
            return self._copy_parts(path, value, parts, uses)
        if issubclass(kind, kinds.CONTAINERS):
            return self._container_needs_copy(path, value, uses, effect)
        if issubclass(kind, np.ndarray | torch.Tensor | bytearray):
            if not effect & Effect.OBSERVE:
                return False
            if getattr(value, "nbytes", 0) > _SMALL_ARRAY_BYTES and not self.edits_in_place:
                self.data[id(value)] = path, value
                return False
        return self._copy(path, value)

    def _container_needs_copy(
        self, path: ObjectPath, value: Any, uses: list[Use], effect: Effect
    ) -> bool:
        if not effect & (Effect.OBSERVE | Effect.CALL):
            return False
        reads = [use for use in uses if use.effect & Effect.OBSERVE]
        if effect & Effect.OVERWRITE or any(use.is_beside("shuffle") for use in reads):
            return self._copy(path, value)
        if effect & Effect.ACCUMULATE:
            appends = any(
                use.steps[-1:] == (CALL,) and not use.effect & Effect.READ for use in uses
            )
            only_counted = all(use.is_beside("len") or use.is_beside("count") for use in reads)
            if only_counted or (_is_flat(value) and not appends):
                self.counters[path] = None
                return False
            return self._copy(path, value)
        if not _is_flat(value) and (self.edits_in_place or not _is_data(value)):
            return self._copy(path, value)
        if _may_be_filled_unseen(value, effect, self.edits_in_place):
            return self._copy(path, value)
        if not value:
            self.containers[id(value)] = path, value
        elif effect & Effect.ESCAPE or not _is_flat(value):
            self.data[id(value)] = path, value
        return False

    def _copy_parts(
        self, path: ObjectPath, value: Any, parts: dict[str, list[Use]], uses: list[Use]
    ) -> bool:
        """Copies the object if one of its attributes or entries is private, and shares the rest."""
        is_dict = issubclass(type(value), dict)
        held = value if is_dict else dict(kinds.attributes_of(value))
        callers = {use.function for use in uses}
        private = [
            self.is_private(
                (path, "[{!r}]" if is_dict else ".{}", name),
                held.get(name, MISSING),
                part_uses,
                owned=not is_dict and callers.isdisjoint(use.function for use in part_uses),
            )
            for name, part_uses in parts.items()
        ]
        if any(private):
            self._plan.add_shell(value)
        return any(private)

    def _copy(self, path: ObjectPath, value: Any) -> bool:
        self._plan.add(path, value)
        return id(value) in self._plan.copied or kinds.is_wrapper(value)


def _may_be_filled_unseen(value: Any, effect: Effect, edits_in_place: bool) -> bool:
    """Whether a container that no statement writes to by name could change all the same. An empty
    list or set that is passed on is taken for a report to the main thread."""
    if hasattr(type(value), "__missing__"):
        return len(value) <= limits.SHALLOW_ITEMS
    is_small = len(value) <= _ITEMS_INSPECTED and (bool(value) or isinstance(value, dict))
    return is_small and edits_in_place and bool(effect & Effect.ESCAPE)


def _is_locked_or_write_only(value: Any, uses: list[Use]) -> bool:
    """Whether a user's object guards itself with a lock, or is only written to."""
    methods = [_member(type(value), use)[1] for use in uses]
    if locks := {name for name, held in kinds.attributes_of(value) if kinds.is_lock(held)}:
        called = [each for each in methods if is_user_function(each)]
        if not called or any(_mentions(type(value), each, locks) for each in called):
            return True
    return not any(use.uses_result for use in uses) and not any(
        is_user_function(method) and edits_its_arguments(method) for method in methods
    )


def _mentions(kind: type, method: Any, names: set[str]) -> bool:
    """Whether a method, or another of its class that it calls, mentions one of these."""
    queue = [method]
    for each in queue:
        mentioned = names_in(each.__code__)
        if names & mentioned:
            return True
        members = (class_member(home, name) for home in kind.__mro__ for name in mentioned)
        queue += {member for member in members if is_user_function(member)}.difference(queue)
    return False


def _member(kind: type, use: Use) -> tuple[str, Any]:
    """The name that a use begins with, and what the class has under it."""
    name = use.steps[0] if use.steps else ""
    name = "__getitem__" if name.startswith("[") else "__call__" if name == CALL else name
    homes = (each for each in kind.__mro__ if name in vars(each))
    return name, next((class_member(home, name) for home in homes), MISSING)


def _uses_by_part(value: Any, uses: list[Use]) -> dict[str, list[Use]] | None:
    """The uses of each attribute, or of each entry of a dict. None if the whole is used."""
    kind, parts = type(value), defaultdict(list)
    if kind is dict:
        if len(value) > _ITEMS_INSPECTED:
            return None
        for use in uses:
            if not use.steps or not use.steps[0].startswith("[") or use.steps[0] == ITEM:
                return None
            parts[use.steps[0][1:-1]].append(use._replace(steps=use.steps[1:]))
        return parts
    if kinds.copyable_base(kind) not in (object, types.SimpleNamespace):
        return None
    pending, entered, names = list(uses), set(), dict(kinds.attributes_of(value))
    for use in pending:
        name, member = _member(kind, use)
        is_absent = member is MISSING and not hasattr(kind, "__getattr__")
        is_store = use.access.action not in (Action.READ, Action.DISCARD)
        is_attribute = use.steps[:1] == (name,)
        if is_attribute and (name in names or is_absent or type(member) in _CONSTANTS):
            parts[name].append(use._replace(steps=use.steps[1:]))
        elif not is_user_function(member) or "super" in names_in(member.__code__) or is_store:
            return None
        elif member not in entered:
            entered.add(member)
            pending += parameter_uses(member, 0)
    return parts


def _items_of(value: Any) -> Iterable[Any]:
    return list(itertools.islice(kinds.items_of(value), _ITEMS_INSPECTED))


def _is_flat(value: Any) -> bool:
    """Whether it is a number, or a container of numbers and strings."""
    return type(value) in kinds.ATOMS or kinds.ATOMS.issuperset(map(type, _items_of(value)))


def _is_data(value: Any) -> bool:
    """Whether its first few hundred parts are all numbers, strings, arrays and containers."""
    queue = [value]
    for each in itertools.islice(queue, 4 * _ITEMS_INSPECTED):
        if type(each) in kinds.CONTAINERS:
            queue += _items_of(each) if len(queue) < 4 * _ITEMS_INSPECTED else ()
        elif type(each) not in kinds.ATOMS and not issubclass(type(each), _ARRAYS):
            return False
    return True
