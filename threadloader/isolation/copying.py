"""Makes one worker's copy of what a Survey chose, with every inner reference kept."""

import copy
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from . import kinds
from .memory import root_of
from .patching import stand_in_for
from .random_patches import ThreadRandomState
from .survey import How, Survey


class Copy:
    """`copy[original]` is the worker's version of an object. Keep it as long as you use those."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._twins: dict[int, Any] = {}
        self._memory: dict[int, Any] = {}
        self._deepcopy_memo: dict[int, Any] = {}
        shells = []
        for key, (original, how) in survey.copied.items():
            base: Any = kinds.copyable_base(type(original)) if how is How.STRUCTURE else None
            if base is None:
                self._twins[key] = self._copy_whole(original, how)
            elif base is not tuple:
                with suppress(TypeError):  # a type that only its own constructor can make
                    self._twins[key] = base.__new__(type(original))
                    shells.append((original, self._twins[key], base))
        finalised = [twin for _, twin, _ in shells if hasattr(type(twin), "__del__")]
        if finalised:
            weakref.finalize(self, _disarm, finalised)
        for original, twin, _ in shells:
            self._fill_attributes(original, twin)
        for original, twin, base in shells:  # second, since hashing a key may need its attributes
            self._fill_items(original, twin, base)
        for key, (original, how) in survey.copied.items():
            for place, item in enumerate(original.flat) if how is How.OBJECTS else ():
                self._twins[key][np.unravel_index(place, original.shape)] = self[item]

    def __getitem__(self, value: Any) -> Any:
        if type(value) in kinds.ATOMS:
            return value
        key = id(value)
        if key not in self._twins:
            if stand_in_for(value) is not value:
                return stand_in_for(value)
            if key not in self._survey.seen:
                return value
            self._twins[key] = value  # what a cycle through immutable objects finds meanwhile
            self._twins[key] = self._rebuild(value)
        return self._twins[key]

    def _copy_whole(self, original: Any, how: How) -> Any:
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
        if (
            kind is functools._lru_cache_wrapper
            and self[value.__wrapped__] is not value.__wrapped__
        ):
            return functools.lru_cache(**value.cache_parameters())(self[value.__wrapped__])
        if kind in (types.MethodType, types.BuiltinMethodType):
            owner = self[value.__self__]
            if owner is not value.__self__:
                is_python = kind is types.MethodType
                return kind(value.__func__, owner) if is_python else getattr(owner, value.__name__)
        return value

    def _repoint(self, reference: Any) -> Any:
        is_proxy = type(reference) is not weakref.ref
        with suppress(ReferenceError, AttributeError):
            target = reference.__repr__.__self__ if is_proxy else reference()
            if self[target] is not target:
                return (weakref.proxy if is_proxy else weakref.ref)(self[target])
        return reference

    def _redirect(self, function: types.FunctionType) -> types.FunctionType:
        """A closure over the dataset, or over a part of it, sees the worker's copy."""
        cells, changed = list(function.__closure__ or ()), False
        for position, cell in enumerate(cells):
            with suppress(ValueError):  # an empty cell
                if self[cell.cell_contents] is not cell.cell_contents:
                    cells[position], changed = types.CellType(self[cell.cell_contents]), True
        defaults = function.__defaults__ or ()
        new_defaults = tuple(self[value] for value in defaults)
        if not changed and all(new is old for new, old in zip(new_defaults, defaults, strict=True)):
            return function
        twin = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, new_defaults, tuple(cells)
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        return twin


@kinds.per_class
def _without_finaliser(kind: type) -> type:
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda self: None})


def _disarm(twins: list[Any]) -> None:
    """A worker process ends without running __del__. A copy's would close or delete what the
    original still uses."""
    for twin in twins:
        try:
            object.__setattr__(twin, "__class__", _without_finaliser(type(twin)))
        except Exception:  # a class that forbids subclasses
            kinds.instance_dict(twin).clear()
