"""Makes one worker's copy of what a Survey chose, with every inner reference kept."""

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
from .patching import stand_in_for
from .random_patches import ThreadRandomState
from .survey import How, Path, Survey
from .user_code import is_user_function, wrapped_functions

# Their objects may be shared among workers although they cannot be copied.
_DATA_PACKAGES = {"builtins", "datetime", "numpy", "pandas", "pathlib", "pyarrow", "re", "torch"}


class Copy:
    """One worker's copy: `copy[original]` is its version of an object."""

    def __init__(
        self,
        survey: Survey,
        suffix: str = "",
        watch: Callable[[Path, Any], None] = lambda path, value: None,
        parent: "Copy | None" = None,
        twins: dict[int, Any] | None = None,
    ) -> None:
        """Copies what the survey has chosen.

        Args:
            suffix: ends the names of the worker's own globals.
            watch: is told of shared data that turns up later, in a cache or a deferred dataset.
            parent, twins: for such later finds, the worker's main copy and the copies to add to.
        """
        self._survey, self._suffix, self._watch, self._parent = survey, suffix, watch, parent
        self._twins: dict[int, Any] = {} if twins is None else twins
        self._memory: dict[int, Any] = {}
        self._deepcopy_memo: dict[int, Any] = (
            parent._deepcopy_memo if twins is not None and parent else {}
        )
        self._finalised: list[Any] = parent._finalised if parent else []
        self._connections: list[sqlite3.Connection] = parent._connections if parent else []
        shells = []
        for key, (original, how) in survey.copied.items():
            if how is How.SHALLOW and type(original) in (dict, list, set):
                self._twins[key] = original.copy()
                continue
            base: Any = kinds.copyable_base(type(original)) if how is How.STRUCTURE else None
            if base is None:
                self._twins[key] = self._copy_whole(original, how)
            elif base is not tuple:
                with suppress(TypeError):  # a type that only its own constructor can make
                    self._twins[key] = base.__new__(type(original))
                    shells.append((original, self._twins[key], base))
        self._finalised += (twin for _, twin, _ in shells if hasattr(type(twin), "__del__"))
        for original, twin, _ in shells:
            if type(original) not in (dict, list):
                self._fill_attributes(original, twin)
        for original, twin, base in shells:  # second, since hashing a key may need its attributes
            self._fill_items(original, twin, base)
        for original in survey.object_arrays:
            for place, item in enumerate(original.flat):
                self._twins[id(original)][np.unravel_index(place, original.shape)] = self[item]

    def release(self) -> None:
        """Ends the copy as a worker process would end: connections close, and no __del__ runs."""
        while self._connections:
            self._connections.pop().close()
        while self._finalised:
            _disarm(self._finalised.pop())
        self._twins.clear()
        self._memory.clear()
        self._deepcopy_memo.clear()

    def __getitem__(self, value: Any) -> Any:
        if type(value) in kinds.ATOMS:
            return value
        key = id(value)
        if key not in self._twins:
            if stand_in_for(value) is not value:
                return stand_in_for(value)
            if key not in self._survey.seen:
                return self._parent[value] if self._parent else value
            self._twins[key] = value  # what a cycle through immutable objects finds meanwhile
            self._twins[key] = self._rebuild(value)
        return self._twins[key]

    def _copy_whole(self, original: Any, how: How) -> Any:
        if how is How.ON_DEMAND:
            path = self._survey.deferred[id(original)]
            kind: Any = OnDemandList if type(original) is list else OnDemandDict
            return kind(original, functools.partial(self._copy_deferred, path))
        if how is How.SQLITE:
            return self._reopen(original)
        if how is How.GLOBAL_GENERATOR:
            return ThreadRandomState()
        if how is How.ARRAY:
            root = root_of(original)
            root = self._survey.roots[root.ctypes.data, root.nbytes]
            memory = self._copy_root(root)
            if original is root or not original.size:
                return memory if original is root else original
            start = original.ctypes.data - root.ctypes.data
            flat = memory.reshape(-1, order="A")
            return np.ndarray(original.shape, original.dtype, flat, start, original.strides)
        if how is How.TENSOR:
            storage = original.untyped_storage()
            twin = torch.empty(0, dtype=original.dtype, device="cpu")
            array = self._survey.roots.get((storage.data_ptr(), storage.nbytes()))
            if array is None:
                memory = self._once(storage._cdata, storage.clone)
            else:  # an array shows the same memory
                flat = self._copy_root(array).reshape(-1, order="A").view(np.uint8)
                memory = self._once(storage._cdata, torch.from_numpy(flat).untyped_storage)
            twin.set_(memory, original.storage_offset(), original.shape, original.stride())
            if type(original) is not torch.Tensor:
                twin = twin.as_subclass(type(original))
            vars(twin).update(vars(original))
            return twin
        if how in (How.FRAME, How.FRAME_VIEW):
            return original.copy(deep=how is How.FRAME)
        if type(original) is torch.Generator:
            return torch.Generator(original.device).set_state(original.get_state())
        try:
            return (
                copy.deepcopy(original, self._deepcopy_memo)
                if how is How.DEEP
                else copy.copy(original)
            )
        except Exception:  # such as an iterator over a generator
            self._survey.uncopied.add(id(original))
            return original

    def _reopen(self, original: Any) -> Any:
        if isinstance(original, sqlite3.Cursor):
            return sqlite.copy_cursor(original, self._reopen(original.connection))
        if id(original) not in self._twins:
            recipe = self._survey.databases[id(original)]
            assert recipe is not None
            self._twins[id(original)] = twin = sqlite.reopen(original, recipe)
            kinds.instance_dict(twin).update(kinds.instance_dict(original))
            self._connections.append(twin)
        return self._twins[id(original)]

    def _copy_deferred(self, path: Path, dataset: Any) -> Any:
        if id(dataset) not in self._twins:
            long_lists = self._survey.copy_long_lists
            survey = Survey({}, long_lists, parent=self._survey, known=self._twins)
            survey.add((path, "[{}]", "..."), dataset)
            twin = self._extend(survey, dataset, self._twins)
            self._twins[id(dataset)] = self._twins[id(twin)] = twin
        return self._twins[id(dataset)]

    def _copy_result(self, name: str, result: Any) -> Any:
        """Of a cached function."""
        if type(result) in kinds.ATOMS:
            return result
        survey = Survey({f"a result of {name}": result}, False, parent=self._survey)
        shared = (type(each) for key, each in survey.seen.items() if key not in survey.copied)
        is_opaque = (
            not kinds.copyable_base(kind) and kinds.package_of(kind) not in _DATA_PACKAGES
            for kind in shared
        )
        return (
            UNCOPYABLE if survey.handles or any(is_opaque) else self._extend(survey, result, None)
        )

    def _extend(self, survey: Survey, value: Any, twins: dict[int, Any] | None) -> Any:
        for path, data in survey.bulk:
            self._watch(path, data)
        with torch.inference_mode(False):
            return Copy(survey, self._suffix, self._watch, self, twins)[value]

    def _copy_root(self, root: np.ndarray) -> np.ndarray:
        return self._once(id(root), lambda: root.copy("K"))

    def _once(self, key: int, make: Any) -> Any:
        if key not in self._memory:
            self._memory[key] = make()
        return self._memory[key]

    def _fill_attributes(self, original: Any, twin: Any) -> None:
        names = kinds.instance_dict(original)
        kinds.instance_dict(twin).update({name: self[value] for name, value in list(names.items())})
        if names is original:  # the `self.__dict__ = self` idiom
            object.__setattr__(twin, "__dict__", twin)
        for slot in kinds.slots_of(type(original)):
            with suppress(AttributeError):  # not set
                slot.__set__(twin, self[slot.__get__(original)])

    def _fill_items(self, original: Any, twin: Any, base: Any) -> None:
        if not hasattr(base, "__len__"):
            return
        deep = id(original) not in self._survey.shallow
        if issubclass(base, dict):
            if base is defaultdict:
                twin.default_factory = self[original.default_factory]
            if not deep and base is not OrderedDict:
                keys, values = list(dict.keys(original)), list(dict.values(original))
                dict.update(twin, zip(self._known(keys), self._known(values), strict=True))
                return
            for key, item in list(base.items(original)):
                base.__setitem__(twin, self[key], self[item])
            return
        items: Any = list(base.__iter__(original))
        items = [self[item] for item in items] if deep else self._known(items)
        base.__init__(twin, items, *([original.maxlen] if base is deque else []))

    def _known(self, items: list[Any]) -> Iterator[Any]:
        """An item of a long container may have been copied by way of a short one."""
        return map(self._twins.get, map(id, items), items)

    def _rebuild(self, value: Any) -> Any:
        """An immutable object is made anew only if something in it has been copied."""
        kind = type(value)
        if kind is types.FunctionType:
            return self._redirect(value)
        if issubclass(kind, tuple) and id(value) in self._survey.copied:
            items = [self[item] for item in value]
            if all(twin is item for twin, item in zip(items, value, strict=True)):
                return value
            twin: Any = tuple.__new__(kind, items)
            self._fill_attributes(value, twin)
            return twin
        if kind in (weakref.ref, *weakref.ProxyTypes):
            return self._repoint(value)
        if kind is functools.partial:
            twin = functools.partial(self[value.func], *self[value.args], **self[value.keywords])
            vars(twin).update(vars(value))
            return twin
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
            twin = copy.copy(value)
            twin.func = self[value.func]
            return twin
        return value

    def _repoint(self, reference: Any) -> Any:
        is_proxy = type(reference) is not weakref.ref
        with suppress(ReferenceError, AttributeError):
            target = reference.__repr__.__self__ if is_proxy else reference()
            if self[target] is not target:
                return (weakref.proxy if is_proxy else weakref.ref)(self[target])
        return reference

    def _redirect(self, function: types.FunctionType) -> types.FunctionType:
        """A clone that sees the worker's versions of its variables, if it has any."""
        survey, code, cells = self._survey, function.__code__, function.__closure__ or ()
        private = [id(cell) in survey.private_cells or self._has_copy(cell) for cell in cells]
        renamed = survey.renamed.get((code, id(function.__globals__)))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not (renamed or any(private) or any(self[each] is not each for each in defaults)):
            return function
        if renamed and any(renamed):
            code = with_suffix(code, self._suffix, *renamed)
        new = [
            cell
            for cell, own in zip(cells, private, strict=True)
            if own and id(cell) not in self._twins
        ]
        self._twins.update({id(cell): types.CellType() for cell in new})
        closure = tuple(self._twins.get(id(cell), cell) for cell in cells)
        twin = types.FunctionType(code, function.__globals__, function.__name__, None, closure)
        self._twins[id(function)] = twin  # now, since its variables may lead back to it
        for cell in new:
            with suppress(ValueError):  # an empty cell
                self._twins[id(cell)].cell_contents = self[cell.cell_contents]
        twin.__defaults__ = tuple(self[value] for value in function.__defaults__ or ())
        twin.__kwdefaults__ = {k: self[v] for k, v in (function.__kwdefaults__ or {}).items()}
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(twin, name, getattr(function, name))
        vars(twin).update({name: self[value] for name, value in vars(function).items()})
        return twin

    def _has_copy(self, cell: types.CellType) -> bool:
        with suppress(ValueError):  # an empty cell
            return self[cell.cell_contents] is not cell.cell_contents
        return False


def _is_users_cache(cache: Any) -> bool:
    """Whether the program made it, around a function of its own or a library's."""
    module = sys.modules.get(getattr(cache, "__module__", ""))
    is_exported = getattr(module, getattr(cache, "__name__", ""), None) is cache
    return any(map(is_user_function, wrapped_functions(cache))) or not is_exported


@kinds.per_class
def _without_finaliser(kind: type) -> type:
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda self: None})


def _disarm(twin: Any) -> None:
    """Keeps a copy's __del__ from closing or deleting what the original still uses."""
    try:
        object.__setattr__(twin, "__class__", _without_finaliser(type(twin)))
    except Exception:  # a class that forbids subclasses
        kinds.instance_dict(twin).clear()
