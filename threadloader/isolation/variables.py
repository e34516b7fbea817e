"""Finds the state that a dataset reaches without owning it.

That is the globals, closure variables, default arguments and class attributes of the functions
that run on workers. `sharing.py` judges each, and `overrides.py` gives workers their own.
"""

import builtins
import enum
import importlib.util
import re
import sys
import types
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import Dataset

from . import kinds
from .bytecode import CALL, Access, Action, accesses_in, imports_in, names_in
from .overrides import class_member
from .paths import format_path
from .plan import CopyPlan
from .sharing import MISSING, SharingPolicy
from .usage import Effect, Use, effect_of, may_edit_in_place, parameter_uses, significant_accesses
from .user_code import (
    is_user_class,
    is_user_function,
    is_user_module,
    leads_to_user_code,
    wrapped_functions,
)

# Their globals are known to hold nothing of a dataset's.
_STATELESS_PACKAGES = {"PIL", "numpy", "threadloader", "torch", "torchvision"}
_NOT_RUN_BY_WORKERS = ("__init__", "__post_init__", "__del__", "__repr__", "__setstate__")
_LOCK_NAME = re.compile("(^|_)(r?lock|mutex)$", re.IGNORECASE)
_PICKLING = {"Pool", "ProcessPoolExecutor", "Parallel", "dumps"}
# Stands for what code that is not read, such as a library's, does with an object.
_UNKNOWN_USE = Use((), Access(False, ("",), None), lambda: None)


@dataclass(eq=False)
class Variable:
    """A name outside the dataset, with its value and the expressions that use it."""

    home: Any  # a module's dict, a class, a closure's cell, or a function for its defaults
    name: str
    value: Any
    label: str  # for messages
    uses: list[Use] = field(default_factory=list)
    readers: set[types.FunctionType] = field(default_factory=set)  # those that name it directly
    module: Any = None  # set if it is reached as `module.name`
    is_private: bool = False


class Variables:
    """The variables that the functions in a plan reach. It adds the private ones to that plan."""

    def __init__(self, plan: CopyPlan) -> None:
        self.functions: list[types.FunctionType] = []  # the user's, that may run on a worker
        self.policy = SharingPolicy(plan, lambda function: function in self._locking)
        self._plan = plan
        self._all: dict[tuple[int, str], Variable] = {}
        self._scanned: set[types.FunctionType] = set()
        self._locking: set[types.FunctionType] = set()
        self._classes: set[type] = set()
        self._methods: list[tuple[type, str, Any]] = []  # that nothing has called for yet
        self._modules: dict[int, Any] = {}  # the user's, that are held or passed on as values
        self._owners: dict[types.FunctionType, type] = {}
        self._mentioned: set[str] = set()
        self._attribute_uses: dict[str, list[Use]] = defaultdict(list)
        while True:
            while self._discover():
                pass
            if not (self._decide() or self._discover()):
                break
        self.private = [variable for variable in self._all.values() if variable.is_private]
        self._record_in_plan()

    def _discover(self) -> bool:
        plan, before = self._plan, (len(self._scanned), len(self._classes), len(self._all))
        for kind in [*plan.classes, *map(type, self.policy.objects.values())]:
            self._add_class(kind)
        while plan.definitions:
            path, value = plan.definitions.pop()
            if is_user_class(value) or is_user_module(value):
                self._follow(Variable(None, "", value, format_path(path)), _UNKNOWN_USE)
        for module in list(self._modules.values()):
            self._add_module(module)
        waiting, self._methods = self._methods, []
        for kind, name, member in waiting:
            if self._may_be_called(kind, name):
                self._variable(kind, name, member, f"{kind.__name__}.{name}")
                self._owners.update(dict.fromkeys(wrapped_functions(member), kind))
                plan.add((f"{kind.__name__}.{name}",), member)
            else:
                self._methods.append((kind, name, member))
        for path, method in plan.methods:
            plan.add(path, method.__func__)
        for function in plan.functions:  # which grows meanwhile
            if function not in self._scanned:
                self._scanned.add(function)
                (self._scan if is_user_function(function) else self._scan_library)(function)
        return before != (len(self._scanned), len(self._classes), len(self._all))

    def _add_module(self, module: Any) -> None:
        """Scans a module, matching `anything.name` to its globals as for class attributes."""
        for name in self._mentioned & vars(module).keys():
            variable = self._global(vars(module), name)
            variable.module = module
            for use in list(self._attribute_uses[name]) or [_UNKNOWN_USE]:
                if use not in variable.uses:
                    self._follow(variable, use)

    def _add_class(self, kind: type) -> None:
        for each in () if kind in self._classes else (*kind.__mro__, *type(kind).__mro__):
            if each in self._classes:
                continue
            self._classes.add(each)
            is_users = is_user_class(each) and not issubclass(each, enum.Enum)
            if not is_users and not (
                issubclass(each, Dataset) and _may_hold_state(each.__module__)
            ):
                continue
            for name in list(vars(each)):
                member = class_member(each, name)
                if functions := wrapped_functions(member):
                    if is_users or any(map(_foreign_globals, functions)):
                        self._methods.append((each, name, member))
                elif is_users and _is_class_data(name, member):
                    self._variable(each, name, member, f"{each.__name__}.{name}")

    def _may_be_called(self, kind: type, name: str) -> bool:
        if name in _NOT_RUN_BY_WORKERS:
            return f"{kind.__qualname__}()" in self._mentioned
        if name in self._mentioned or name.startswith("__") or "getattr" in self._mentioned:
            return True
        bases = [base for base in kind.__mro__ if not is_user_class(base)]
        if any("lightning" in kinds.package_of(base) for base in bases):  # whose hooks train
            return False
        # A library's base class may call it, as with forward(), apply() and get().
        return any(base is not Dataset and _is_third_party(base) for base in bases)

    def _variable(self, home: Any, name: str, value: Any, label: str) -> Variable:
        if (id(home), name) not in self._all:
            self._all[id(home), name] = Variable(home, name, value, label)
        return self._all[id(home), name]

    def _global(self, names: dict[str, Any], name: str) -> Variable:
        return self._variable(names, name, names.get(name, MISSING), f"the global {name}")

    def _captured(self, function: types.FunctionType) -> dict[str, Variable]:
        """A function's closure variables and default arguments."""
        code, found = function.__code__, {}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            if type(value) not in kinds.ATOMS:
                label = f"the default of {name} in {function.__qualname__}"
                found[name] = self._variable(function, name, value, label)
        for name, cell in cells:
            value = MISSING
            with suppress(ValueError):  # an empty cell
                value = cell.cell_contents
            label = f"the variable {name} in {function.__qualname__}"
            found[name] = self._variable(cell, name, value, label)
        return found

    def _scan(self, function: types.FunctionType) -> None:
        code, captured = function.__code__, self._captured(function)
        self.functions.append(function)
        self._mentioned |= names_in(code)
        self.policy.edits_in_place |= may_edit_in_place(code)
        if self._owners.get(function) in self._plan.record_classes:  # whose `self` is shared
            self.policy.edits_in_place |= any(access.store for access in accesses_in(code))
        named = [
            self._global(function.__globals__, a.path[0]) for a in accesses_in(code) if a.is_global
        ]
        for variable in (*named, *captured.values()):
            variable.readers.add(function)
        imported = self._imported(function)
        accesses, callee = significant_accesses(code), None
        for number, access in enumerate(accesses):
            root, use = access.path[0], Use(access.path[1:], access, function)
            self._note_attributes(use)
            if access.is_global:
                variable = self._global(function.__globals__, root)
            elif root in captured or root in imported:
                variable = captured.get(root) or imported[root]
                is_local = root in imported or variable.home is function
                if is_local and use.effect & Effect.WRITE and not use.steps:
                    continue
            else:
                continue
            if callee and not use.steps and accesses[callee[0]].line == access.line:
                # An argument of a helper, which is followed one level down.
                variable.uses += parameter_uses(callee[1], number - callee[0] - 1) or [use]
                self._follow(variable, use, note=False)
                continue
            if use.steps[:1] == (CALL,) and is_user_function(variable.value):
                callee = number, variable.value
            self._follow(variable, use)

    def _imported(self, function: types.FunctionType) -> dict[str, Variable]:
        found = {}
        for name, module_name, attribute in imports_in(function.__code__):
            with suppress(ImportError):
                package = function.__globals__.get("__package__")
                module_name = importlib.util.resolve_name(module_name, package)
            module = sys.modules.get(module_name)
            if is_user_module(module) and attribute:
                found[name] = self._global(vars(module), attribute)
                found[name].module = module
            elif is_user_module(module):
                found[name] = Variable(None, name, module, name)
        return found

    def _follow(self, variable: Variable, use: Use, note: bool = True) -> None:
        """Notes the use, and goes on into modules, classes and functions."""
        value, name = variable.value, use.steps[0] if use.steps else ""
        if note:
            variable.uses.append(use)
        if kinds.is_lock(value):
            self._locking.add(use.function)
        elif is_user_class(value):
            self._add_class(value)
            if name in (CALL, ""):
                self._mentioned.update(f"{each.__qualname__}()" for each in value.__mro__)
            elif len(use.steps) == 1 and use.access.store:
                self._note_class_store(value, use)
        elif is_user_module(value) and name.isidentifier():
            inner = self._global(vars(value), name)
            inner.module = value
            self._follow(inner, use._replace(steps=use.steps[1:]))
        elif is_user_module(value):
            self._modules[id(value)] = value
        elif leads_to_user_code(value):
            self._plan.add((variable.label,), value)
            if type(value) is types.FunctionType and name.isidentifier() and name[:2] != "__":
                label = f"{value.__qualname__}.{name}"
                inner = self._variable(value, f".{name}", vars(value).get(name, MISSING), label)
                inner.readers.add(value)
                inner.uses.append(use._replace(steps=use.steps[1:]))

    def _note_attributes(self, use: Use) -> None:
        """Records each `anything.name`, to be matched with class attributes by name."""
        path = use.access.path
        for position, name in enumerate(use.steps):
            rest = use.steps[position + 1 :]
            if rest or not use.access.store:
                self._attribute_uses[name].append(use._replace(steps=rest))
            if _LOCK_NAME.search(name):
                self._locking.add(use.function)
        is_class = path[:-1] in (("cls",), ("type", CALL)) or path[-2:-1] == ("__class__",)
        if use.access.store and is_class and use.function in self._owners:
            self._note_class_store(self._owners[use.function], use)

    def _note_class_store(self, kind: type, use: Use) -> None:
        name = use.steps[-1]
        home = next((each for each in kind.__mro__ if name in vars(each)), kind)
        value = class_member(home, name) if name in vars(home) else MISSING
        if is_user_class(home):
            variable = self._variable(home, name, value, f"{home.__name__}.{name}")
            variable.uses.append(use._replace(steps=()))

    def _scan_library(self, function: types.FunctionType) -> None:
        """Looks in a library's variables for a tokenizer or a transform, and leaves the rest."""
        found = [self._global(function.__globals__, name) for name in _foreign_globals(function)]
        may_copy = _may_hold_state(function.__globals__.get("__name__"))
        for variable in [*found, *self._captured(function).values()]:
            variable.readers.add(function)
            if wrapped_functions(variable.value):
                self._plan.add((variable.label,), variable.value)
            elif may_copy and _is_foreign(variable.value, function):
                variable.uses.append(_UNKNOWN_USE)

    def _uses_of(self, variable: Variable) -> list[Use]:
        if not isinstance(variable.home, type):
            return variable.uses
        by_name = self._attribute_uses[variable.name]
        uses = variable.uses + [use for use in by_name if self._may_reach(use, variable)]
        # With none, a library's base class may still call it.
        return [_UNKNOWN_USE] if not uses and callable(variable.value) else uses

    def _may_reach(self, use: Use, variable: Variable) -> bool:
        """Whether a use can mean this class's attribute. `self.name` in another class cannot."""
        owner = self._owners.get(use.function)
        if owner is None or use.access.path[:2] != ("self", variable.name):
            return True
        return any({owner, variable.home} <= set(kind.__mro__) for kind in self._classes)

    def _decide(self) -> bool:
        """Marks the variables that have to be private. Whether there were new ones."""
        policy, changed = self.policy, False
        shared = [(v, self._uses_of(v)) for v in self._all.values() if not v.is_private]
        cloned = {f for v in self._all.values() if v.is_private for f in _functions_to_clone(v)}
        policy.counters.clear()
        policy.report_lines = {
            use.line
            for _, uses in shared
            if not effect_of(uses) & Effect.OBSERVE
            for use in uses
            if use.effect & Effect.WRITE
        }
        for variable, uses in shared:
            value = variable.value
            if (functions := wrapped_functions(value)) and not effect_of(uses) & Effect.REBIND:
                is_cache = kinds.holds_cache(value) and any(map(is_user_function, functions))
                variable.is_private = is_cache or not cloned.isdisjoint(functions)
            elif value is MISSING and _is_builtin(variable, uses):
                continue
            elif value is sys:
                variable.is_private = any(_redirects_output(use) for use in uses)
            elif uses and (effect_of(uses) & Effect.REBIND or not _is_definition(value)):
                variable.is_private = policy.is_private((variable.label,), value, uses)
            elif type(variable.home) is types.CellType:
                variable.is_private = id(value) in self._plan.copied
            changed |= variable.is_private
        return changed

    def _record_in_plan(self) -> None:
        plan = self._plan
        for variable in self.private:
            if type(variable.home) is types.CellType:
                plan.private_cells.add(id(variable.home))
            for function in _functions_to_clone(variable):
                names, stores = plan.renamed_in(function)
                if type(variable.home) is dict:
                    names.add(variable.name)
                elif isinstance(variable.home, type):
                    own = (use for use in variable.uses if use.function is function)
                    stores.update(use.access.store for use in own if use.access.store)
            if type(variable.home) is dict and self._mentioned & _PICKLING:
                # pickle checks that a function is the one in its module.
                variable.module = sys.modules.get(variable.home.get("__name__", ""))
        plan.bulk += (v for key, v in self.policy.data.items() if key not in plan.seen)


def _functions_to_clone(variable: Variable) -> set[types.FunctionType]:
    if isinstance(variable.home, type):
        return {use.function for use in variable.uses if use.access.store}
    return variable.readers


def _redirects_output(use: Use) -> bool:
    return use.steps in (("stdout",), ("stderr",)) and use.access.action is Action.ASSIGN


def _is_builtin(variable: Variable, uses: list[Use]) -> bool:
    is_global = type(variable.home) is dict and not effect_of(uses) & Effect.REBIND
    return is_global and hasattr(builtins, variable.name)


def _is_definition(value: Any) -> bool:
    return issubclass(type(value), type | types.ModuleType)


def _is_class_data(name: str, member: Any) -> bool:
    is_special = name.startswith("__") or not name.isidentifier()
    return not (is_special or type(member) in kinds.ATOMS or hasattr(type(member), "__get__"))


def _is_third_party(kind: type) -> bool:
    return kinds.package_of(kind) not in sys.stdlib_module_names


def _may_hold_state(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package not in _STATELESS_PACKAGES and package not in sys.stdlib_module_names


def _is_foreign(value: Any, function: types.FunctionType) -> bool:
    """Whether it is a callable object that the function's package has taken from another."""
    kind, package = type(value), str(function.__globals__.get("__name__")).partition(".")[0]
    if not callable(value) or not kinds.copyable_base(kind) or kinds.package_of(kind) == package:
        return False
    return is_user_class(kind) or _may_hold_state(kind.__module__)


def _foreign_globals(function: types.FunctionType) -> list[str]:
    names = function.__globals__
    if not _may_hold_state(names.get("__name__")):
        return []
    mentioned = names_in(function.__code__) & names.keys()
    return [name for name in sorted(mentioned) if _is_foreign(names[name], function)]
