"""Arrays and tensors that are too large to copy, lent to a worker.

It reads the program's memory, and gets copies of the slices that it takes. As soon as it writes, to
the whole or to such a slice, all its views move to a copy-on-write copy.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from .memory import Memory, address_of, array_at

MOST_SLICE_BYTES = 16 << 20  # a larger slice is lent in turn
_RECENT = 16  # slices that are checked for edits at each read. The rest are after each batch.
_DESCRIPTIONS = frozenset({"dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides"})
# Ways to an array's memory that no hook would see a write through.
_EXPOSING = frozenset(
    {
        *("base", "ctypes", "data", "flags", "flat", "setflags", "resize", "__dlpack__"),
        *("__array_interface__", "__array_struct__", "__array__", "numpy", "data_ptr"),
        *("storage", "untyped_storage", "_typed_storage", "__setitem__", "__set__"),
        "__cuda_array_interface__",  # torch's constructors ask for it before they take the memory
    }
)
_IN_PLACE = frozenset(
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
)


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's elements as opaque items. Unlike `numpy()`, it takes any dtype."""
    width = tensor.element_size()
    strides = tuple(step * width for step in tensor.stride())
    typestr = f"<u{width}" if width <= 8 else "<c16"
    return array_at(tensor.data_ptr(), tensor, tuple(tensor.shape), typestr, strides)


class Loan:
    """One worker's use of one range of the program's memory."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._own: np.ndarray | None = None
        self._slice_bytes = 0  # copied since `settle`
        self._views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._slices: dict[Any, list[Any]] = {}  # each with its source, its copy and their bytes

    def lend(self, values: Any) -> Any:
        """Returns the worker's version of an array or a tensor on the program's memory."""
        if isinstance(values, np.ndarray):
            plain: Any = values.view(np.ndarray)
            plain.flags.writeable = False
            view = plain.view(LentArray)
        else:
            plain = values.detach().as_subclass(torch.Tensor)
            view = plain.as_subclass(LentTensor)
        view._loan, view._plain = self, plain
        self._views[id(view)] = view
        if self._own is not None:
            self._move(view)
        return view

    def own(self) -> None:
        """Moves every view to the worker's own copy."""
        if self._own is None:
            self._memory.was_read = True
            self._memory.freeze()
            self._own = self._memory.private({})
            for view in list(self._views.values()):
                self._move(view)

    def _moved(self, values: np.ndarray) -> np.ndarray:
        start = address_of(values) - self._memory.address
        return np.ndarray(values.shape, values.dtype, self._own, start, values.strides)

    def _move(self, view: Any) -> None:
        plain = view._plain
        if isinstance(plain, np.ndarray):
            view._plain = self._moved(plain)
            # C code reads the array's first field, and numpy offers no way to set it.
            pointer = ctypes.c_void_p.from_address(id(view) + object.__basicsize__)
            pointer.value = address_of(view._plain)
            np.ndarray.setflags(view, write=True)
        else:
            storage = torch.from_numpy(self._own).untyped_storage()
            start = (plain.data_ptr() - self._memory.address) // plain.element_size()
            place = storage, start, plain.shape, plain.stride()
            view._plain = plain.new_empty(0).set_(*place)
            with torch._C.DisableTorchFunctionSubclass():
                view.data = view._plain

    def _is_source(self, value: Any) -> bool:
        if type(value) is np.ndarray:
            return np.may_share_memory(value, self._memory.data)
        is_dense = type(value) is torch.Tensor and value.layout is torch.strided
        return is_dense and 0 <= value.data_ptr() - self._memory.address < self._memory.size

    def hand_out(self, value: Any) -> Any:
        """Returns a result as it is, unless it is a view of the program's memory."""
        if type(value) in (list, tuple):
            return type(value)(map(self.hand_out, value))
        if not self._is_source(value):
            return value
        if value.nbytes > MOST_SLICE_BYTES:
            return self.lend(value)
        source = value if type(value) is np.ndarray else _as_array(value)
        key = address_of(source), source.shape, source.strides, source.dtype
        if key not in self._slices:
            copy = source.copy("K")
            self._slice_bytes += copy.nbytes
            self._slices[key] = [source, copy, copy.tobytes()]
        copy = self._slices[key][1][...]
        return copy if source is value else torch.from_numpy(copy).view(value.dtype)

    def index(self, view: Any, key: Any) -> Any:
        self._memory.was_read = True
        found = view._plain[key]
        if type(found) is np.void:  # a view of one record
            return self.index(view, (*key, ...) if type(key) is tuple else (key, ...))[()]
        if self._slice_bytes > 4 * MOST_SLICE_BYTES:
            self.settle()
        if self._slices:
            source = _as_array(found) if type(found) is torch.Tensor else found
            recent = islice(reversed(self._slices.values()), _RECENT)
            if self._is_source(found):
                recent = (each for each in recent if np.may_share_memory(each[0], source))  # type: ignore[assignment]
            if self._keep_edits(list(recent)):
                found = view._plain[key]
        return self.hand_out(found) if isinstance(found, np.ndarray | torch.Tensor) else found

    def _keep_edits(self, slices: list[Any]) -> bool:
        """Brings slices and the whole into line. Returns whether a slice had been edited."""
        edited = [each for each in slices if each[1].tobytes() != each[2]]
        for source, copy, before in edited:
            self.own()
            target = self._moved(source)
            new, old, held = (
                np.frombuffer(x, "u1") for x in (copy.tobytes(), before, target.tobytes())
            )
            target[...] = np.where(new != old, new, held).view(copy.dtype).reshape(copy.shape)
        for each in slices if self._own is not None else ():
            each[1][...] = self._moved(each[0])
            each[2] = each[1].tobytes()
        return bool(edited)

    def settle(self) -> None:
        """Keeps the edits to all slices, and forgets the slices that are out of use."""
        self._keep_edits(list(self._slices.values()))
        slices, self._slice_bytes = self._slices.items(), 0
        self._slices = {key: each for key, each in slices if sys.getrefcount(each[1]) > 2}


def is_lent(value: Any) -> bool:
    return type(value) in LENT


def owned(value: Any) -> Any:
    """Returns a plain array or tensor that may be written to, for one that is lent."""
    if not is_lent(value):
        return value
    value._loan.settle()
    value._loan.own()
    return value._plain


def _call(function: Callable[..., Any], args: Any, kwargs: Any, writes: bool = False) -> Any:
    """Calls a function of numpy's or torch's on the plain versions of what is lent."""
    lent = list(filter(is_lent, tree_leaves((args, kwargs))))
    for each in lent:
        each._loan._memory.was_read = True
        each._loan.settle()
        if writes:
            each._loan.own()
    plain = tree_map(lambda each: each._plain if is_lent(each) else each, (args, kwargs))
    try:
        result = function(*plain[0], **plain[1])
    except ValueError as error:
        if writes or not ("read-only" in str(error) or "writeable" in str(error)):
            raise
        return _call(function, args, kwargs, writes=True)
    for each in lent:
        if writes:
            each._loan.settle()
        result = each if result is each._plain else each._loan.hand_out(result)
    return result


class LentArray(np.ndarray):
    _loan: Loan
    _plain: np.ndarray

    def __getattribute__(self, name: str) -> Any:
        get = np.ndarray.__getattribute__
        if name in _DESCRIPTIONS or (name[0] == "_" and name not in _EXPOSING):
            return get(self, name)
        if name in _EXPOSING:
            return getattr(owned(self), name)
        if callable(method := getattr(np.ndarray, name, None)):
            return lambda *args, **kwargs: _call(method, (self, *args), kwargs)
        return _call(getattr, (self, name), {})

    def __array_finalize__(self, source: Any) -> None:
        # For what numpy makes from one without passing a hook. `Loan.lend` then sets its own.
        self._loan = source._loan if type(source) is LentArray else _NO_LOAN
        self._plain = np.ndarray.view(self, np.ndarray)

    def __getitem__(self, key: Any) -> Any:
        return self._loan.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        owned(self)[key] = value
        self._loan.settle()

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _call(getattr(ufunc, method), args, kwargs, writes=method == "at")

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        return _call(getattr(function, "_implementation", function), args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__


class LentTensor(torch.Tensor):
    _loan: Loan
    _plain: torch.Tensor

    def __getitem__(self, key: Any) -> Any:
        return self._loan.index(self, key)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        return len(self._plain)

    def size(self, *dimension: Any, **named: Any) -> Any:
        return self._plain.size(*dimension, **named)

    shape = property(lambda self: self._plain.shape)

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        in_place = name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")
        in_place = in_place or name in _EXPOSING or kwargs.get("inplace") or "out" in kwargs
        target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        with torch._C.DisableTorchFunctionSubclass():
            return _call(func, args, kwargs, bool(in_place) and type(target) is not torch.Tensor)


_NO_LOAN = Loan(Memory(address_of(_NOTHING := np.zeros(1)), 0, _NOTHING))
LENT = (LentArray, LentTensor)
