"""The states of arrays, tensors, images and DataFrames."""

import copy
import mmap
import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch

from . import kinds
from .loans import MOST_SLICE_BYTES, Loan, is_lent, owned
from .memory import Memory, address_of
from .states import Budget, Part, State, Structure, is_heavy

_LEAST_LENT_BYTES = 256 << 10


class Block(State):
    """The memory that arrays and tensors are views of. A copy is its bytes, or a `Loan` of them."""

    __slots__ = ()

    def __init__(self, memory: Memory) -> None:
        self.original = memory

    def build(self, copier: Any) -> Any:
        memory = self.original
        most = MOST_SLICE_BYTES if copier.is_in_record else _LEAST_LENT_BYTES
        if memory.is_frozen or memory.size <= most:
            copier.add_weight(memory.size)
            return memory.private(copier.mappings)
        return copier.borrow(memory)

    def describes(self, value: Any, version_of: Callable[[Any], Any]) -> bool:
        return type(value) is np.ndarray and self.original.equals(value)


class _View(State):
    """An array or a tensor."""

    __slots__ = ("memory", "plain", "_attributes", "_stamp")

    memory: Memory
    plain: Any  # without a subclass, and with the shape that the original had

    def _find_memory(self, address: int, size: int, owner: Any, budget: Budget) -> None:
        memory = budget.memories.get((address, size))
        if memory is None:
            memory = budget.memories[address, size] = Memory(address, size, owner)
            if budget.affords_bytes(size):
                memory.freeze(budget.arena)
        self.memory, self._attributes = memory, dict(kinds.instance_dict(self.original))
        self._stamp = None if budget.is_live else self._take_stamp()

    def _take_stamp(self) -> Any:
        return self.memory.spots()

    def parts(self) -> Iterable[Part]:
        return ((".{}", name, value) for name, value in self._attributes.items())

    def build(self, copier: Any) -> Any:
        block = copier.shell(self.memory)
        if block is self.memory:  # a copier that lends nothing
            return self.original
        if type(block) is not Loan:
            clone = self._on(block)
        else:
            clone = block.hand_out(self.plain) if copier.is_in_record else block.lend(self.plain)
            if is_lent(clone) and self._may_be_lent():
                return clone
        clone = self._with_class(owned(clone))
        if self._attributes:
            copier.later(self._fill, clone)
        return clone

    def _fill(self, clone: Any, copier: Any) -> None:
        vars(clone).update({name: copier.shell(x) for name, x in self._attributes.items()})

    def describes(self, value: Any, version_of: Callable[[Any], Any]) -> bool:
        names = kinds.instance_dict(value)
        return (value.shape, value.dtype) == (self.plain.shape, self.plain.dtype) and all(
            each is version_of(self._attributes.get(name)) for name, each in names.items()
        )

    def has_changed(self) -> bool:
        return self._take_stamp() != self._stamp

    def _on(self, block: np.ndarray) -> Any:
        raise NotImplementedError

    def _may_be_lent(self) -> bool:
        raise NotImplementedError

    def _with_class(self, clone: Any) -> Any:
        raise NotImplementedError


class Array(_View):
    __slots__ = ()

    def __init__(self, values: np.ndarray, root: np.ndarray, budget: Budget) -> None:
        self.original, self.plain = values, np.ndarray.view(values, np.ndarray)
        steps = [(length - 1) * step for length, step in zip(root.shape, root.strides, strict=True)]
        below = sum(step for step in steps if step < 0)
        size = sum(map(abs, steps)) + root.itemsize
        self._find_memory(address_of(root) + below, size, root, budget)
        if type(values) is np.memmap:
            self._attributes.pop("_mmap", None)

    def _on(self, block: np.ndarray) -> Any:
        plain = self.plain
        start = address_of(plain) - self.memory.address
        clone = np.ndarray(plain.shape, plain.dtype, block, start, plain.strides)
        clone.flags.writeable = plain.flags.writeable
        return clone

    def _may_be_lent(self) -> bool:
        return type(self.original) in (np.ndarray, np.memmap)

    def _with_class(self, clone: Any) -> Any:
        return clone if type(self.original) is np.ndarray else clone.view(type(self.original))


class Tensor(_View):
    __slots__ = ()

    def __init__(self, tensor: torch.Tensor, plain: torch.Tensor, budget: Budget) -> None:
        self.original, self.plain, storage = tensor, plain, plain.untyped_storage()
        self._find_memory(storage.data_ptr(), storage.nbytes(), storage, budget)

    def _take_stamp(self) -> Any:
        return self.plain.is_inference() or self.plain._version, self.memory.spots()

    def _on(self, block: np.ndarray) -> Any:
        plain, storage = self.plain, torch.from_numpy(block).untyped_storage()
        clone = torch.empty(0, dtype=plain.dtype, device="cpu")
        return clone.set_(storage, plain.storage_offset(), plain.shape, plain.stride())

    def _may_be_lent(self) -> bool:
        return type(self.original) in (torch.Tensor, torch.nn.Parameter)

    def _with_class(self, clone: Any) -> Any:
        kind, needs_grad = type(self.original), self.original.requires_grad
        if kind is torch.Tensor and not needs_grad:
            return clone
        return torch.Tensor._make_subclass(kind, clone, needs_grad)


class Copied(State):
    """An object that refers to no other, and that `make_copy` copies."""

    __slots__ = ("_frozen", "_make_copy", "_size", "_bytes_of")

    def __init__(
        self,
        original: Any,
        make_copy: Callable[[Any], Any],
        budget: Budget,
        size: int = 0,
        bytes_of: Callable[[Any], Any] | None = None,
    ) -> None:
        self.original, self._make_copy = original, make_copy
        self._size, self._bytes_of = size, bytes_of
        self._frozen = make_copy(original) if budget.affords_bytes(size) else original

    def build(self, copier: Any) -> Any:
        copier.add_weight(self._size)
        return self._make_copy(self._frozen)

    def describes(self, value: Any, version_of: Callable[[Any], Any]) -> bool:
        return self._bytes_of is not None and self._bytes_of(value) == self._bytes_of(self._frozen)

    def has_changed(self) -> bool:
        return self._bytes_of is not None and not self.describes(self.original, lambda x: x)


class _ObjectRows(np.ndarray):
    """A long array of objects, which hands out the worker's copies of them."""

    _copy: Callable[[Any], Any] | None = None

    def __getitem__(self, key: Any) -> Any:
        found = np.ndarray.view(self, np.ndarray)[key]
        if self._copy is None:
            return found
        is_item = np.ndim(np.broadcast_to(False, self.shape)[key]) == 0
        return self._copy(found) if is_item else _map_objects(self._copy, found)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def _own(self) -> Any:
        if self._copy is not None:
            self.__setstate__((1, self.shape, self.dtype, np.False_, list(self[...].flat)))
            self._copy = None
        return np.ndarray.view(self, np.ndarray)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._own()[key] = value

    def __getattribute__(self, name: str) -> Any:
        if name[0] == "_" or name in ("dtype", "ndim", "shape", "size"):
            return np.ndarray.__getattribute__(self, name)
        return getattr(self._own(), name)


def _map_objects(function: Callable[[Any], Any], values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, values.flat), object, values.size).reshape(values.shape)


class Objects(State):
    """An array of objects."""

    __slots__ = ("_values", "_is_flat", "_is_long")

    def __init__(self, values: np.ndarray, budget: Budget) -> None:
        self.original, self._values = values, values.copy()
        self._values.flags.writeable = False
        items, fits = self._values.ravel(), budget.affords_pointers(values.size)
        self._is_flat = fits and kinds.is_flat(items)
        self._is_long = not self._is_flat and (not fits or is_heavy(items))

    def parts(self) -> Iterable[Part]:
        items = () if self._is_flat or self._is_long else self._values.flat
        return ((".flat[{}]", place, item) for place, item in enumerate(items))

    def build(self, copier: Any) -> Any:
        if self._is_long:
            rows = self._values.view(_ObjectRows)
            rows._copy = copier.record
            return rows
        clone = self._values.copy()
        if not self._is_flat:
            copier.later(lambda *_: np.copyto(clone, _map_objects(copier.shell, clone)), clone)
        return clone


class Frame(State):
    """A DataFrame or a Series. From pandas 3 on, a shallow copy of one is copy-on-write."""

    __slots__ = ("_frozen", "_is_deep", "_cells", "_flat")

    def __init__(self, frame: Any, budget: Budget) -> None:
        self._is_deep = int(sys.modules["pandas"].__version__.partition(".")[0]) < 3
        self.original, self._frozen = frame, frame.copy(deep=self._is_deep)
        dtypes = frame.dtypes if frame.ndim == 2 else [frame.dtype]
        places = [number for number, dtype in enumerate(dtypes) if dtype == np.dtype(object)]
        columns = {n: (frame.iloc[:, n] if frame.ndim == 2 else frame).to_numpy() for n in places}
        self._cells = {n: cells.copy() for n, cells in columns.items() if not kinds.is_flat(cells)}
        self._flat = {n for n, cells in self._cells.items() if _are_flat_lists(cells)}

    def build(self, copier: Any) -> Any:
        clone = self._frozen.copy(deep=self._is_deep)
        series = sys.modules["pandas"].Series
        for number, cells in self._cells.items():
            cells = _map_objects(list.copy if number in self._flat else copier.shell, cells)
            if clone.ndim == 1:
                return series(cells, clone.index, object, clone.name)
            clone.isetitem(number, series(cells, clone.index, object))
        return clone


def _are_flat_lists(cells: np.ndarray) -> bool:
    """Whether they are distinct lists of numbers and strings, which are quick to copy."""
    are_lists = set(map(type, cells)) == {list} and len(set(map(id, cells))) == len(cells)
    return are_lists and kinds.ATOMS.issuperset(map(type, chain.from_iterable(cells)))


def array_state(values: np.ndarray, budget: Budget) -> State | None:
    if values.dtype == object and type(values) is np.ndarray:
        return Objects(values, budget)
    if values.dtype.hasobject or not values.size:
        return Copied(values, copy.deepcopy, budget)
    root = values
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not root.flags.writeable:
        return None
    owner = root.base.obj if isinstance(root.base, memoryview) else root.base
    if isinstance(owner, torch.Tensor):
        if owner.is_shared():
            return None
    elif owner is not None and type(owner) not in (bytes, bytearray):
        mapping = budget.mappings.at(address_of(root))
        is_mapped = isinstance(owner, mmap.mmap) or hasattr(owner, "_wrapper")
        if mapping.is_shared if mapping else is_mapped and getattr(root, "mode", "") != "c":
            return None  # between processes too
    return Array(values, root, budget)


def tensor_state(tensor: torch.Tensor, budget: Budget) -> State | None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        if not tensor.is_cpu:  # worker processes share a device's memory too
            return None
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not is_dense or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
            return Copied(tensor, lambda each: each.detach().clone(), budget)
        plain = torch.Tensor.as_subclass(tensor.detach(), torch.Tensor)
    storage = plain.untyped_storage()
    mapping = None if storage.resizable() else budget.mappings.at(storage.data_ptr())
    if plain.is_shared() or (mapping and mapping.is_shared):
        return None
    return Tensor(tensor, plain, budget)


def image_state(image: Any, budget: Budget) -> State:
    if "_pending_header" in vars(image):
        _ = image.info  # which parses it
    if "_pending_pixels" in vars(image):
        _ = image.im  # which makes them
    return Structure(image)


def pixels_state(core: Any, budget: Budget) -> State:
    """For the object that holds a PIL image's pixels."""

    def bytes_of(pixels: Any) -> Any:
        return sys.modules["PIL.Image"].Image()._new(pixels).tobytes()

    return Copied(core, type(core).copy, budget, 4 * core.size[0] * core.size[1], bytes_of)
