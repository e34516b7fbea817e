"""Makes one worker's copy of the objects in a CopyPlan, keeping the references between them."""

import copy
import functools
import sqlite3
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from . import kinds, sqlite
from .bytecode import with_suffix
from .caches import UNCOPYABLE, private_cache
from .memory import root_of
from .on_demand import OnDemandDict, OnDemandList
from .patching import proxy_for
from .paths import ObjectPath
from .plan import CopyMode, CopyPlan
from .random_patches import ThreadRandomState
from .user_code import is_user_function, wrapped_functions

# Their objects may be shared among workers although they cannot be copied.
_DATA_PACKAGES = {"builtins", "datetime", "numpy", "pandas", "pathlib", "pyarrow", "re", "torch"}


class WorkerCopy:
    """One worker's copy: `copy[original]` is its version of an object."""

    def __init__(
        self,
        plan: CopyPlan,
        suffix: str = "",
        on_shared_data: Callable[[ObjectPath, Any], None] = lambda path, value: None,
        parent: "WorkerCopy | None" = None,
        clones: dict[int, Any] | None = None,
    ) -> None:
        """Copies what the plan has chosen.

        Args:
            suffix: ends the names of the worker's own globals.
            on_shared_data: is called with shared data that turns up later, in a cache's result or
                in a dataset that is copied on demand.
            parent, clones: for such later finds, the worker's main copy and the clones to add to.
        """
        self._plan, self._suffix, self._on_shared_data, self._parent = (
            plan,
            suffix,
            on_shared_data,
            parent,
        )
        self._clones: dict[int, Any] = {} if clones is None else clones
        self._memory: dict[int, Any] = {}
        self._deepcopy_memo: dict[int, Any] = (
            parent._deepcopy_memo if clones is not None and parent else {}
        )
        self._finalised: list[Any] = parent._finalised if parent else []
        self._connections: list[sqlite3.Connection] = parent._connections if parent else []
        shells = []
        for key, (original, mode) in plan.copied.items():
            if mode is CopyMode.SHALLOW and type(original) in (dict, list, set):
                self._clones[key] = original.copy()
                continue
            base: Any = kinds.copyable_base(type(original)) if mode is CopyMode.STRUCTURE else None
            if base is None:
                self._clones[key] = self._copy_whole(original, mode)
            elif base is not tuple:
                with suppress(TypeError):  # a type that only its own constructor can make
                    self._clones[key] = base.__new__(type(original))
                    shells.append((original, self._clones[key], base))
        self._finalised += (clone for _, clone, _ in shells if hasattr(type(clone), "__del__"))
        for original, clone, _ in shells:
            if type(original) not in (dict, list):
                self._fill_attributes(original, clone)
        for original, clone, base in shells:  # second, since hashing a key may need its attributes
            self._fill_items(original, clone, base)
        for original in plan.object_arrays:
            for place, item in enumerate(original.flat):
                self._clones[id(original)][np.unravel_index(place, original.shape)] = self[item]

    def release(self) -> None:
        """Ends the copy as a worker process would end: connections close, and no __del__ runs."""
        while self._connections:
            self._connections.pop().close()
        while self._finalised:
            _disable_finaliser(self._finalised.pop())
        self._clones.clear()
        self._memory.clear()
        self._deepcopy_memo.clear()

    def __getitem__(self, value: Any) -> Any:
        if type(value) in kinds.ATOMS:
            return value
        key = id(value)
        if key not in self._clones:
            if proxy_for(value) is not value:
                return proxy_for(value)
            if key not in self._plan.seen:
                return self._parent[value] if self._parent else value
            self._clones[key] = value  # what a cycle through immutable objects finds meanwhile
            self._clones[key] = self._rebuild(value)
        return self._clones[key]

    def _copy_whole(self, original: Any, mode: CopyMode) -> Any:
        if mode is CopyMode.ON_DEMAND:
            path = self._plan.deferred[id(original)]
            kind: Any = OnDemandList if type(original) is list else OnDemandDict
            return kind(original, functools.partial(self._copy_deferred, path))
        if mode is CopyMode.SQLITE:
            return self._reopen(original)
        if mode is CopyMode.GLOBAL_GENERATOR:
            return ThreadRandomState()
        if mode is CopyMode.ARRAY:
            root = root_of(original)
            root = self._plan.roots[root.ctypes.data, root.nbytes]
            memory = self._copy_root(root)
            if original is root or not original.size:
                return memory if original is root else original
            start = original.ctypes.data - root.ctypes.data
            flat = memory.reshape(-1, order="A")
            return np.ndarray(original.shape, original.dtype, flat, start, original.strides)
        if mode is CopyMode.TENSOR:
            storage = original.untyped_storage()
            clone = torch.empty(0, dtype=original.dtype, device="cpu")
            array = self._plan.roots.get((storage.data_ptr(), storage.nbytes()))
            if array is None:
                memory = self._once(storage._cdata, storage.clone)
            else:  # an array shows the same memory
                flat = self._copy_root(array).reshape(-1, order="A").view(np.uint8)
                memory = self._once(storage._cdata, torch.from_numpy(flat).untyped_storage)
            clone.set_(memory, original.storage_offset(), original.shape, original.stride())
            if type(original) is not torch.Tensor:
                clone = clone.as_subclass(type(original))
            vars(clone).update(vars(original))
            return clone
        if mode in (CopyMode.FRAME, CopyMode.FRAME_VIEW):
            return original.copy(deep=mode is CopyMode.FRAME)
        if type(original) is torch.Generator:
            return torch.Generator(original.device).set_state(original.get_state())
        try:
            return (
                copy.deepcopy(original, self._deepcopy_memo)
                if mode is CopyMode.DEEP
                else copy.copy(original)
            )
        except Exception:  # such as an iterator over a generator
            self._plan.uncopied.add(id(original))
            return original

    def _reopen(self, original: Any) -> Any:
        if isinstance(original, sqlite3.Cursor):
            return sqlite.copy_cursor(original, self._reopen(original.connection))
        if id(original) not in self._clones:
            recipe = self._plan.databases[id(original)]
            assert recipe is not None
            self._clones[id(original)] = clone = sqlite.reopen(original, recipe)
            kinds.instance_dict(clone).update(kinds.instance_dict(original))
            self._connections.append(clone)
        return self._clones[id(original)]

    def _copy_deferred(self, path: ObjectPath, dataset: Any) -> Any:
        if id(dataset) not in self._clones:
            long_lists = self._plan.copy_long_lists
            plan = CopyPlan({}, long_lists, parent=self._plan, known=self._clones)
            plan.add((path, "[{}]", "..."), dataset)
            clone = self._extend(plan, dataset, self._clones)
            self._clones[id(dataset)] = self._clones[id(clone)] = clone
        return self._clones[id(dataset)]

    def _copy_result(self, name: str, result: Any) -> Any:
        """Copies what a cached function has returned, or returns UNCOPYABLE."""
        if type(result) in kinds.ATOMS:
            return result
        plan = CopyPlan({f"a result of {name}": result}, False, parent=self._plan)
        shared = (type(each) for key, each in plan.seen.items() if key not in plan.copied)
        is_opaque = (
            not kinds.copyable_base(kind) and kinds.package_of(kind) not in _DATA_PACKAGES
            for kind in shared
        )
        return UNCOPYABLE if plan.handles or any(is_opaque) else self._extend(plan, result, None)

    def _extend(self, plan: CopyPlan, value: Any, clones: dict[int, Any] | None) -> Any:
        for path, data in plan.bulk:
            self._on_shared_data(path, data)
        with torch.inference_mode(False):
            return WorkerCopy(plan, self._suffix, self._on_shared_data, self, clones)[value]

    def _copy_root(self, root: np.ndarray) -> np.ndarray:
        return self._once(id(root), lambda: root.copy("K"))

    def _once(self, key: int, make: Any) -> Any:
        if key not in self._memory:
            self._memory[key] = make()
        return self._memory[key]

    def _fill_attributes(self, original: Any, clone: Any) -> None:
        names = kinds.instance_dict(original)
        kinds.instance_dict(clone).update(
            {name: self[value] for name, value in list(names.items())}
        )
        if names is original:  # the `self.__dict__ = self` idiom
            object.__setattr__(clone, "__dict__", clone)
        for slot in kinds.slots_of(type(original)):
            with suppress(AttributeError):  # not set
                slot.__set__(clone, self[slot.__get__(original)])

    def _fill_items(self, original: Any, clone: Any, base: Any) -> None:
        if not hasattr(base, "__len__"):
            return
        deep = id(original) not in self._plan.shallow
        if issubclass(base, dict):
            if base is defaultdict:
                clone.default_factory = self[original.default_factory]
            if not deep and base is not OrderedDict:
                keys, values = list(dict.keys(original)), list(dict.values(original))
                dict.update(clone, zip(self._known(keys), self._known(values), strict=True))
                return
            for key, item in list(base.items(original)):
                base.__setitem__(clone, self[key], self[item])
            return
        items: Any = list(base.__iter__(original))
        items = [self[item] for item in items] if deep else self._known(items)
        base.__init__(clone, items, *([original.maxlen] if base is deque else []))

    def _known(self, items: list[Any]) -> Iterator[Any]:
        """Swaps in the clones of those items of a long container that were copied another way."""
        return map(self._clones.get, map(id, items), items)

    def _rebuild(self, value: Any) -> Any:
        """Clones an immutable object if something in it has been copied, or else returns it."""
        kind = type(value)
        if kind is types.FunctionType:
            return self._clone_function(value)
        if issubclass(kind, tuple) and id(value) in self._plan.copied:
            items = [self[item] for item in value]
            if all(clone is item for clone, item in zip(items, value, strict=True)):
                return value
            clone: Any = tuple.__new__(kind, items)
            self._fill_attributes(value, clone)
            return clone
        if kind in (weakref.ref, *weakref.ProxyTypes):
            return self._clone_weak_reference(value)
        if kind is functools.partial:
            clone = functools.partial(self[value.func], *self[value.args], **self[value.keywords])
            vars(clone).update(vars(value))
            return clone
        if kind is kinds.CACHE:
            function = self[value.__wrapped__]
            if function is value.__wrapped__ and not _is_users_cache(value):
                return value
            name = getattr(value, "__name__", "a cache")
            return private_cache(value, function, functools.partial(self._copy_result, name))
        if kind is types.MethodType:
            function, owner = self[value.__func__], self[value.__self__]
            is_same = function is value.__func__ and owner is value.__self__
            return value if is_same else kind(function, owner)
        if kind is types.BuiltinMethodType and self[value.__self__] is not value.__self__:
            return getattr(self[value.__self__], value.__name__)
        if kind in (classmethod, staticmethod):
            return kind(self[value.__func__])
        if kind is property:
            return property(self[value.fget], self[value.fset], value.fdel)
        if kind is functools.cached_property:
            clone = copy.copy(value)
            clone.func = self[value.func]
            return clone
        return value

    def _clone_weak_reference(self, reference: Any) -> Any:
        is_proxy = type(reference) is not weakref.ref
        with suppress(ReferenceError, AttributeError):
            target = reference.__repr__.__self__ if is_proxy else reference()
            if self[target] is not target:
                return (weakref.proxy if is_proxy else weakref.ref)(self[target])
        return reference

    def _clone_function(self, function: types.FunctionType) -> types.FunctionType:
        """Returns a function that sees the worker's versions of this one's variables."""
        plan, code, cells = self._plan, function.__code__, function.__closure__ or ()
        private = [id(cell) in plan.private_cells or self._has_copy(cell) for cell in cells]
        renamed = plan.renamed.get((code, id(function.__globals__)))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not (renamed or any(private) or any(self[each] is not each for each in defaults)):
            return function
        if renamed and any(renamed):
            code = with_suffix(code, self._suffix, *renamed)
        new = [
            cell
            for cell, own in zip(cells, private, strict=True)
            if own and id(cell) not in self._clones
        ]
        self._clones.update({id(cell): types.CellType() for cell in new})
        closure = tuple(self._clones.get(id(cell), cell) for cell in cells)
        clone = types.FunctionType(code, function.__globals__, function.__name__, None, closure)
        self._clones[id(function)] = clone  # now, since its variables may lead back to it
        for cell in new:
            with suppress(ValueError):  # an empty cell
                self._clones[id(cell)].cell_contents = self[cell.cell_contents]
        clone.__defaults__ = tuple(self[value] for value in function.__defaults__ or ())
        clone.__kwdefaults__ = {k: self[v] for k, v in (function.__kwdefaults__ or {}).items()}
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(clone, name, getattr(function, name))
        vars(clone).update({name: self[value] for name, value in vars(function).items()})
        return clone

    def _has_copy(self, cell: types.CellType) -> bool:
        with suppress(ValueError):  # an empty cell
            return self[cell.cell_contents] is not cell.cell_contents
        return False


def _is_users_cache(cache: Any) -> bool:
    """Whether the program made this functools cache, and not a library."""
    module = sys.modules.get(getattr(cache, "__module__", ""))
    is_exported = getattr(module, getattr(cache, "__name__", ""), None) is cache
    return any(map(is_user_function, wrapped_functions(cache))) or not is_exported


@kinds.per_class
def _without_finaliser(kind: type) -> type:
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda self: None})


def _disable_finaliser(clone: Any) -> None:
    """Keeps a copy's __del__ from closing or deleting what the original still uses."""
    try:
        object.__setattr__(clone, "__class__", _without_finaliser(type(clone)))
    except Exception:  # a class that forbids subclasses
        kinds.instance_dict(clone).clear()
