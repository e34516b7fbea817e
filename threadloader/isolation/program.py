"""One worker's view of the program: its copies of objects, and its own variables and classes."""

import importlib.machinery
import sys
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np
import torch

from ..patching import set_module_property
from . import classes, kinds, libraries, sharing
from .bytecode import globals_needed_early, names_in, with_hooks
from .copying import Copier
from .current import current
from .gate import Setting, Ticket
from .generators import is_generator
from .kinds import MISSING
from .libraries import home_of, is_exempt, is_listed
from .loans import Loan
from .memory import Memory
from .namespaces import Namespace, module_view
from .process_settings import set_on_worker
from .process_state import assign_stream
from .snapshot import Snapshot, has_variables
from .states import State
from .substitutes import IDS, NAMES, Substitutes

_PICKLING = frozenset(
    {"Pool", "ProcessPoolExecutor", "Parallel", "Process", "pickle", "dill", "save"}
)
_SETTINGS = (list, tuple, dict, set, np.ndarray, torch.Tensor)
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)


class Program(Copier):
    def __init__(self, snapshot: Snapshot, ticket: Ticket) -> None:
        super().__init__(snapshot.state_of)
        self.snapshot, self.ticket = snapshot, ticket
        self.substitutes = Substitutes(self)
        self.on_generator: Callable[[Any, str], None] | None = None  # for one beyond the snapshot
        self.variable = "the dataset"  # that is being copied, for messages
        self._builtins = self.substitutes.builtins() | _ATTRIBUTE_BUILTINS
        self._namespaces: dict[int, Namespace] = {}
        self._classes: dict[int, tuple[dict[str, Any], dict[str, Any]] | None] = {}  # frozen, own
        self._kinds: list[type] = []  # so that their ids stay valid
        self._stand_ins = classes.StandIns()
        self._connections: list[Any] = []
        self._library_caches: dict[Any, int] = {}  # on methods, with their sizes
        self._pickles = False

    # ---- Objects

    def _state_for(self, value: Any) -> State | None:
        state = self._state_of(value)
        if id(type(value)) not in self._classes and id(value) not in sharing.objects:
            self.adopt(type(value))
        if self.on_generator and is_generator(value) and id(value) not in self.snapshot.states:
            self.later(lambda *_: self._note_generator(value), None)
        return state

    def _note_generator(self, original: Any) -> None:
        if self.on_generator and self.version_of(original) is not original:
            self.on_generator(self.version_of(original), self.variable)

    def _shared(self, value: Any) -> Any:
        if id(value) in sharing.objects:
            return value
        if (substitute := self.substitutes.find(value)) is not value:
            return substitute
        if issubclass(type(value), types.ModuleType):
            return self._module(value)
        if issubclass(type(value), type):
            self.adopt(value)
        elif callable(value) and kinds.is_compiled(type(value)) and hasattr(value, "__name__"):
            self._use_compiled(home_of(value))
        return value

    def borrow(self, memory: Memory) -> Any:
        self._loans.append(Loan(memory))
        return self._loans[-1]

    def closing(self, connection: Any) -> Any:
        self._connections.append(connection)
        return connection

    def shares_locks(self) -> bool:
        """They may guard what the program has declared as shared."""
        return self.snapshot.reaches_shared or bool(libraries.declared)

    def name_of(self, value: Any) -> str:
        return self.snapshot.name_of(value) or f"an object in {self.variable}"

    def take_turns(self, cause: str) -> None:
        self.ticket.take_turns(cause)

    def refused(self, original: Any, stand_in: Any) -> Any:
        return stand_in

    def refuse(self, message: str) -> NoReturn:
        self.ticket.refuse(message)

    def _use_compiled(self, module: str) -> None:
        if not is_exempt(module):
            package = module.partition(".")[0]
            self.take_turns(
                f"samples run compiled code of {package}, which is not known to be thread-safe. "
                f'If it is, call threadloader.shared("{package}")'
            )

    # ---- Modules and functions

    def _namespace(self, live: dict[str, Any]) -> Namespace:
        if id(live) not in self._namespaces:
            frozen = self.snapshot.globals_of(live)
            copy = partial(self._copy_global, str(frozen.get("__name__")))
            self._namespaces[id(live)] = Namespace(live, frozen, copy, self._builtins)
        return self._namespaces[id(live)]

    def _copy_global(self, module: str, name: str, value: Any) -> Any:
        self.variable = f"the global {name} of {module}"
        self.substitutes.imports.reseed_if_new(module, own := self[value])
        return own

    def _module(self, module: types.ModuleType) -> Any:
        names = kinds.instance_dict(module)
        if is_exempt(names.get("__name__")) or type(module).__name__ == "_ModuleView":
            return module
        if str(names.get("__file__")).endswith(_EXTENSIONS):
            self._use_compiled(names["__name__"])
            return module
        view = self._clones[id(module)] = module_view(
            module, self._namespace(names), self.__getitem__
        )
        return view

    def code_and_globals(self, function: Any) -> tuple[Any, dict[str, Any]]:
        code, live = function.__code__, function.__globals__
        if is_exempt(live.get("__name__")):
            return code, live
        namespace, mentioned = self._namespace(live), names_in(code)
        namespace.keep_builtins(mentioned)
        for name in (*globals_needed_early(code), *namespace.shadows):
            self.later(lambda name, _: namespace.variable(name), name)
        if not self._pickles and not _PICKLING.isdisjoint(mentioned):
            self._pickles = True
            for state in list(self._states.values()):
                _let_pickle_find(state.original)
        if self._pickles:
            _let_pickle_find(function)
        if "__class__" in code.co_freevars:
            self._prepare_super(function, mentioned)
        variables = self.snapshot.class_variables
        hooked = frozenset(name for name in mentioned if name in NAMES or name in variables)
        # Python specialises code for its globals, so each worker gets a code object of its own.
        return _with_hooks(code, code.co_filename, hooked).replace(), namespace.names

    # ---- Classes

    def adopt(self, kind: type) -> None:
        """Makes the methods and attributes of a class and its bases this worker's own."""
        with self._lock:
            for each in (
                (*kind.__mro__, *type(kind).__mro__) if id(kind) not in self._classes else ()
            ):
                if id(each) not in self._classes:
                    self._classes[id(each)] = None
                    self._kinds.append(each)
                    self._adopt_alone(each)

    def _adopt_alone(self, kind: type) -> None:
        if has_variables(kind):
            members = self.snapshot.members_of(kind)
            self._classes[id(kind)] = members, {}
            for name, member in members.items():
                if classes.needs_stand_in(member) and not self._is_setting(kind, member):
                    self._stand_ins.add(kind, name)
            for name, _ in classes.enum_attributes(kind):
                self._stand_ins.add(kind, name, of_enum=True)
        elif not kinds.is_compiled(kind):
            held = (x.fget if type(x) is property else x for x in list(vars(kind).values()))
            caches: Any = (each for each in held if type(each) is kinds.CACHE)
            self._library_caches |= {cache: cache.cache_info().currsize for cache in caches}
        elif id(kind) not in sharing.objects and not kind.__module__.startswith(_BINDINGS):
            self._use_compiled(home_of(kind))

    def _prepare_super(self, method: Any, names: tuple[str, ...]) -> None:
        """What `super()` reads passes no hook, and so needs a stand-in."""
        with suppress(ValueError):  # the class is still being made
            cell = method.__closure__[method.__code__.co_freevars.index("__class__")]
            for base in filter(has_variables, cell.cell_contents.__mro__[1:]):
                members = self.snapshot.members_of(base)
                for name in members.keys() & names:
                    if classes.is_data(members[name]):
                        self._stand_ins.add(base, name)

    def _is_setting(self, kind: type, member: Any) -> bool:
        """Whether hooks do for this attribute, so that it can stay in `vars(kind)`."""
        states = self.snapshot.states
        is_known = id(kind) in states and id(member) in states and not issubclass(kind, type)
        if not (is_known and classes.is_data(member)):
            return False
        return states[id(member)] is None or type(member) in _SETTINGS

    def member(self, kind: type, name: str) -> Any:
        """The worker's value of `vars(kind)[name]`, or MISSING."""
        tables = self._classes.get(id(kind))
        if tables is None:
            self.adopt(kind)
            if (tables := self._classes[id(kind)]) is None:  # declared as shared meanwhile
                return classes.members_of(kind).get(name, MISSING)
        frozen, own = tables
        if name not in own:
            self.variable = f"{kind.__name__}.{name}"
            own.setdefault(name, self[frozen.get(name, MISSING)])
        return own[name]

    def class_variable(self, kind: type, name: str) -> Any:
        """The worker's value of a data attribute of a class or its bases, or MISSING."""
        for each in kind.__mro__:
            if (tables := self._classes.get(id(each))) is None:
                if name in vars(each):
                    break
            elif (value := tables[1].get(name, tables[0].get(name, MISSING))) is not MISSING:
                return self.member(each, name) if classes.is_data(value) else MISSING
        return MISSING

    def assign_member(self, kind: type, name: str, value: Any) -> bool:
        """Assigns a class's attribute for this worker alone. False if the class is not its own."""
        if tables := self._classes.get(id(kind)):
            tables[1][name] = value
            self._stand_ins.add(kind, name, is_assigned=True)
        return bool(tables)

    def has_class(self, kind: type) -> bool:
        return self._classes.get(id(kind)) is not None

    # ---- The whole

    def variables(self) -> dict[str, Any]:
        """The dicts in which the worker has its variables so far, by name."""
        found = {f"{each.names.get('__name__')}": each.names for each in self._namespaces.values()}
        tables = ((kind, self._classes.get(id(kind))) for kind in self._kinds)
        return found | {kind.__qualname__: pair[1] for kind, pair in tables if pair}

    def release(self) -> list[weakref.ref[Any]]:
        """Drops all, as the end of a process does. Returns references to the objects it made."""
        with self._lock:
            self._stand_ins.remove_all()
            for namespace in self._namespaces.values():
                namespace.close()
            for cache, size in self._library_caches.items():
                if cache.cache_info().currsize > size:  # its keys would keep every epoch's copies
                    cache.cache_clear()
            while self._connections:
                self._connections.pop().close()
            made = [x for x in self._clones.values() if self.original_of(x) is not x]
            for clone in made:
                _end(clone)
            if not all(map(kinds.is_exported, filter(self.has_class, self._kinds))):
                for cache in kinds.class_caches:
                    cache.cache_clear()
            for table in (self._kinds, self._clones, self._states, self._namespaces, self._classes):
                table.clear()
            self._records, self._loans, self.mappings = [], [], {}
            self.snapshot = Snapshot({})
            self._state_of = self.snapshot.state_of
            self.shell = lambda value: value  # type: ignore[method-assign]
            return [weakref.ref(x) for x in made if type(x).__weakrefoffset__ and not callable(x)]


_BINDINGS = ("pybind11", "_cython", "nanobind", "swig", "_cffi")  # each object of theirs has a home


@lru_cache(maxsize=16384)
def _with_hooks(code: types.CodeType, file: str, hooked: frozenset[str]) -> types.CodeType:
    return with_hooks(code, hooked, load_attribute, store_attribute)


def load_attribute(owner: Any, name: str) -> Any:
    """`getattr` for a worker's code. It does not see what the loop has assigned to a class."""
    program = current.program
    if program is None:
        return getattr(owner, name)
    if name in program.snapshot.class_variables:
        kind = owner if issubclass(type(owner), type) else type(owner)
        is_own = program.has_class(kind) and not issubclass(type(owner), threading.local)
        if is_own and (kind is owner or name not in kinds.instance_dict(owner)):
            value = program.class_variable(kind, name)
            if value is not MISSING:
                return value
    value = getattr(owner, name)
    if owner is sys or (id(value) in IDS and name in NAMES):
        return program.substitutes.find(value)
    return partial(_subclasses, program, value) if name == "__subclasses__" else value


def _subclasses(program: "Program", find: Any) -> list[Any]:
    return list(map(program.__getitem__, find()))


def store_attribute(owner: Any, name: str, value: Any) -> None:
    """`setattr` for a worker's code."""
    program = current.program
    if program is None or not issubclass(type(owner), (type, types.ModuleType)):
        return setattr(owner, name, value)
    if isinstance(owner, type) and program.assign_member(owner, name, value):
        return None
    if owner is sys and name in ("stdout", "stderr"):
        return assign_stream(name, value)
    home = owner.__module__ if isinstance(owner, type) else owner.__name__
    is_exported = not isinstance(owner, type) or kinds.is_exported(owner)
    is_flag = is_listed(home) and is_exported and home != "warnings"
    if is_flag and current.ticket and not _equal(getattr(owner, name, MISSING), value):
        set_on_worker(_flag(owner, name))
    return setattr(owner, name, value)


def _equal(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in kinds.ATOMS and old == new)


@lru_cache(maxsize=256)
def _flag(owner: Any, name: str) -> Setting:
    def assign(value: Any) -> None:
        with suppress(AttributeError):
            delattr(owner, name) if value is MISSING else setattr(owner, name, value)

    def get() -> Any:
        return vars(owner).get(
            name, MISSING if isinstance(owner, type) else getattr(owner, name, MISSING)
        )

    return Setting(f"{owner.__name__}.{name}", get, assign)


def _getattr(owner: Any, name: str, default: Any = MISSING, /) -> Any:
    try:
        return load_attribute(owner, name)
    except AttributeError:
        if default is MISSING:
            raise
        return default


def _delattr(owner: Any, name: str, /) -> None:
    program = current.program
    if not (program and isinstance(owner, type) and program.assign_member(owner, name, MISSING)):
        delattr(owner, name)


_ATTRIBUTE_BUILTINS = {"getattr": _getattr, "setattr": store_attribute, "delattr": _delattr}


def _let_pickle_find(function: Any) -> None:
    """pickle checks that a function is the one in its module, so a worker must find its own."""
    if type(function) is not types.FunctionType:
        return
    module, name = sys.modules.get(function.__module__), function.__qualname__
    names = kinds.instance_dict(module)
    if names.get(name) is function and module and not hasattr(type(module), name):

        def get() -> Any:
            if name not in names:
                raise AttributeError(name)
            return current.program.version_of(names[name]) if current.program else names[name]

        set_module_property(module, name, get, partial(names.__setitem__, name))


def _end(clone: Any) -> None:
    """Keeps a copy's __del__ from closing or deleting what the original still uses."""
    kind = type(clone)
    if hasattr(kind, "__del__") and not kinds.is_compiled(kind):
        try:
            object.__setattr__(clone, "__class__", _without_finaliser(kind))
        except Exception:  # a class that forbids subclasses
            kinds.instance_dict(clone).clear()


@kinds.per_class
def _without_finaliser(kind: type) -> type:
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda self: None})
