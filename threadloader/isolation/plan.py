"""Walks a dataset once and decides what each worker gets a copy of.

The walk is breadth first, so that a dataset's own attributes come before the depths of its data
when the budgets run out.
"""

import array
import ctypes
import functools
import io
import itertools
import mmap
import queue
import sqlite3
import types
from collections import deque
from collections.abc import Container, Mapping
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from . import kinds, limits, sqlite
from .generators import is_generator
from .memory import SharedMappings, owner_of, root_of
from .patching import FunctionProxy, proxy_for, rebind_in_class, rebind_in_function
from .paths import ObjectPath
from .random_patches import HIDDEN_GENERATOR, ThreadRandom, ThreadRandomState
from .user_code import is_user_class


class CopyMode(Enum):
    """How an object is copied."""

    STRUCTURE = auto()  # a new object, whose attributes and items are translated in turn
    SHALLOW = auto()
    DEEP = auto()
    ARRAY = auto()
    TENSOR = auto()
    FRAME = auto()
    FRAME_VIEW = auto()  # a new DataFrame on the same data
    GLOBAL_GENERATOR = auto()
    SQLITE = auto()  # a new connection to the same database, or a cursor on that
    ON_DEMAND = auto()  # a long list of datasets, each copied when it is first used


_PLAIN = frozenset({dict, list, set, tuple})
_PARTS_OF_CALLABLES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__",),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    **dict.fromkeys((kinds.CACHE, classmethod, staticmethod), ("__wrapped__",)),
}


class CopyPlan:
    """The objects that each worker gets a copy of, and those that stay shared."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        copy_long_lists: bool,
        copies: int = 1,
        may_defer: bool = False,
        parent: "CopyPlan | None" = None,
        known: Container[int] = (),
    ) -> None:
        """Walks the objects in `roots`, which are given by name.

        Args:
            copy_long_lists: for iterable datasets, which often shuffle a long list in place.
            copies: the number of workers, which share the budgets. 0 for a walk that only looks.
            may_defer: whether the datasets in a long list may be left until they are used.
            parent, known: an earlier plan, and further ids, whose objects this one passes over.
        """
        self.copied: dict[int, tuple[Any, CopyMode]] = {}
        self.seen: dict[int, Any] = {}
        self.shallow: set[int] = set()  # containers whose items are shared
        self.roots: dict[tuple[int, int], np.ndarray] = {}  # of copied arrays, by address and size
        self.object_arrays: list[np.ndarray] = []  # whose items are copied too
        self.databases: dict[int, sqlite.Recipe | None] = {}
        self.iterators: dict[int, ObjectPath] = {}
        self.uncopied: set[int] = set()  # filled by WorkerCopy, where copying fails
        self.bulk: list[tuple[ObjectPath, Any]] = []  # shared, although a worker could change it
        self.handles: list[tuple[ObjectPath, str]] = []
        self.queues: list[ObjectPath] = []
        self.mappings: list[ObjectPath] = []  # mmaps, which have a position too
        self.definitions: list[tuple[ObjectPath, Any]] = []  # classes and modules held as values
        self.deferred: dict[int, ObjectPath] = {}  # the lists whose datasets are copied on demand
        self.generators: list[Any] = []  # `seed=` numbers them in this order, so it must stay
        self.generator_paths: list[ObjectPath] = []
        self.holders: dict[int, list[tuple[Any, Any]]] = {}  # of generators and their tuples
        self.functions: list[types.FunctionType] = []
        self.methods: list[tuple[ObjectPath, types.MethodType]] = []
        self.method_caches: dict[Any, int] = {}  # lru_caches on the classes, with their sizes
        self.record_classes: set[type] = set()  # of objects that stay shared
        self.classes: dict[type, None] = parent.classes if parent else {}
        # From variables.py: the closure cells that each worker has to itself, and by code and
        # module the globals and the assignments to class attributes that it has to itself.
        self.private_cells: set[int] = parent.private_cells if parent else set()
        self.renamed: dict[Any, tuple[set[str], set[Any]]] = parent.renamed if parent else {}
        self.copy_long_lists = copy_long_lists
        self._is_late = parent is not None
        self._known = (parent.seen if parent else ()), known
        self._copies, self._may_defer = copies, may_defer
        self._objects_left = self._allowance = max(
            limits.OBJECTS_IN_ALL // (copies or 1), limits.LEAST_OBJECTS
        )
        self._pointers_left = limits.POINTERS_IN_ALL // max(copies, 4)
        self._shared_mappings: SharedMappings = (
            parent._shared_mappings if parent else SharedMappings()
        )
        self._record_looks_left = limits.FEW_ITEMS
        self._bytes_left = limits.TOTAL_BYTES
        self._fitting: dict[tuple[int, int], bool] = {}
        self._queue: deque[tuple[ObjectPath, Any, bool]] = deque()
        self._holder: Any = None  # the object that is being visited
        self._in_data = False  # whether it lies in a long container, with no dataset between
        for name, value in roots.items():
            self._enqueue((name,), None, value)
        self._walk()

    def add(self, path: ObjectPath, value: Any) -> None:
        """Walks one more object, with a small budget even if the dataset has used up the rest."""
        self._objects_left = max(self._objects_left, limits.LEAST_OBJECTS // 20)
        self._holder, self._in_data = None, False
        self._enqueue(path, None, value)
        self._walk()

    def add_shell(self, value: Any) -> None:
        """Has an object copied without walking what it holds, which stays shared unless added."""
        self.copied.setdefault(id(value), (value, CopyMode.STRUCTURE))

    def add_method(self, path: ObjectPath, method: Any) -> None:
        """Has a bound method follow its object, if that is copied, without walking the object."""
        if id(method) not in self.seen and type(method) is types.MethodType:
            self.methods.append((path, method))
        self.seen[id(method)] = method

    def renamed_in(self, function: types.FunctionType) -> tuple[set[str], set[Any]]:
        key = function.__code__, id(function.__globals__)
        return self.renamed.setdefault(key, (set(), set()))

    def _add(self, parent: ObjectPath, pattern: str, key: Any, value: Any) -> None:
        if type(value) not in kinds.ATOMS:
            self._enqueue((parent, pattern, key), key, value)

    def _enqueue(self, path: ObjectPath, key: Any, value: Any) -> None:
        self._queue.append((path, value, self._in_data))
        if is_generator(value) or (type(value) is tuple and value and is_generator(value[0])):
            self.holders.setdefault(id(value), []).append((self._holder, key))

    def _walk(self) -> None:
        while self._queue:
            path, value, self._in_data = self._queue.popleft()
            kind, key = type(value), id(value)
            if (
                kind in kinds.ATOMS
                or key in self.seen
                or key in self._known[0]
                or key in self._known[1]
            ):
                continue
            if issubclass(kind, (FunctionProxy, ThreadRandom)) or proxy_for(value) is not value:
                continue
            self.seen[key] = self._holder = value
            if kind in _PLAIN:
                mode = self._visit_structure(path, value)
            else:
                mode = None if self._visit_callable(path, value) else self._visit_data(path, value)
            if mode is not None:
                self.copied[key] = value, mode
                self._objects_left -= 3 if mode in (CopyMode.ARRAY, CopyMode.TENSOR) else 1

    def _is_over_budget(self, more: int = 0) -> bool:
        """Whether to stop copying. Data stops first, so a transform is copied at any depth."""
        return self._objects_left - more <= (0 if self._in_data else -self._allowance // 2)

    def _visit_callable(self, path: ObjectPath, value: Any) -> bool:
        kind = type(value)
        if kind is types.FunctionType:
            rebind_in_function(value)
            self.functions.append(value)
            for name, held in kinds.closure_of(value):
                # variables.py judges the rest, but does not see what is planned later.
                is_code = callable(held) if self._is_late else type(held) is types.FunctionType
                if is_code or is_generator(held):
                    self._add(path, " (its variable {})", name, held)
        elif kind in _PARTS_OF_CALLABLES:
            for name in _PARTS_OF_CALLABLES[kind]:
                self._add(path, ".{}", name, getattr(value, name))
            if kind is types.MethodType:
                self.methods.append((path, value))
        else:
            return False
        return True

    def _visit_data(self, path: ObjectPath, value: Any) -> CopyMode | None:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            return self._visit_array(path, value)
        if issubclass(kind, torch.Tensor):
            return self._visit_tensor(path, value)
        if is_generator(value):
            return self._visit_generator(path, value)
        if issubclass(kind, type | types.ModuleType):
            self.definitions.append((path, value))
            return None
        if kinds.is_frame(value):
            fits = self._fits_budget(path, value, id(value), 8 * value.size)
            if fits:  # the objects in its cells are shared all the same
                self.bulk.append((path, value))
            return CopyMode.FRAME if fits else CopyMode.FRAME_VIEW
        if kind in (bytearray, array.array) or _is_own_c_buffer(value):
            size = memoryview(value).nbytes
            return CopyMode.SHALLOW if self._fits_budget(path, value, id(value), size) else None
        if kind in (io.BytesIO, io.StringIO):
            return None if value.closed else CopyMode.SHALLOW  # which copies on write
        if issubclass(kind, sqlite3.Connection | sqlite3.Cursor) and self._can_reopen(value):
            return CopyMode.SQLITE
        if description := kinds.describe_handle(value):
            self.handles.append((path, description))
            return None
        if kinds.is_instance(value, "PIL.Image", "Image"):
            size = 4 * value.width * value.height
            return CopyMode.DEEP if self._fits_budget(path, value, id(value), size) else None
        if kinds.is_instance(value, "tokenizers", "Tokenizer"):
            return CopyMode.DEEP  # each call rewrites its padding and truncation
        if issubclass(kind, queue.Queue | queue.SimpleQueue):
            self.queues.append(path)
        if kind is mmap.mmap and not value.closed:
            self.mappings.append(path)
        if kind is types.GeneratorType:  # one that has ended
            return None
        if hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools"):
            self.iterators[id(value)] = path
            # The others hold iterators, which a shallow copy would go on sharing.
            return CopyMode.SHALLOW if kind.__name__.endswith("_iterator") else CopyMode.DEEP
        return self._visit_structure(path, value)

    def _can_reopen(self, value: Any) -> bool:
        connection = value.connection if isinstance(value, sqlite3.Cursor) else value
        if self._copies and id(connection) not in self.databases:
            self.databases[id(connection)] = sqlite.recipe_for(connection)
        return bool(self.databases.get(id(connection)))

    def _visit_generator(self, path: ObjectPath, value: Any) -> CopyMode | None:
        if type(value) is torch.Generator and value._cdata == torch.default_generator._cdata:  # type: ignore[attr-defined]
            return None  # the worker's draws from it reach its own stream anyway
        if value is HIDDEN_GENERATOR or type(value) is ThreadRandomState:
            return CopyMode.GLOBAL_GENERATOR
        self.generators.append(value)
        self.generator_paths.append(path)
        return CopyMode.DEEP

    def _visit_array(self, path: ObjectPath, values: np.ndarray) -> CopyMode | None:
        if not values.flags.writeable:
            return None
        root = root_of(values)
        owner = owner_of(root)
        if owner is not None and type(owner) not in (bytes, bytearray):
            is_tensor = isinstance(owner, torch.Tensor)
            if self._shared_mappings.hold(root.ctypes.data, if_unknown=not is_tensor):
                return None  # shared between processes too
            if isinstance(owner, torch.Tensor) and owner.is_shared():
                return None
            if not is_tensor:  # a copy would no longer follow whoever owns the memory
                self.bulk.append((path, values))
                return None
        if not self._fits_budget(path, values, root.ctypes.data, root.nbytes):
            return None
        if values.dtype == object and values.size <= limits.DEEP_ITEMS:
            for place, item in enumerate(values.flat):
                self._add(path, ".flat[{}]", place, item)
            self.object_arrays.append(values)
            return CopyMode.SHALLOW
        if root.dtype.hasobject:
            self.bulk.append((path, values))
        elif type(values) is np.ndarray and root.flags.forc:
            self.roots.setdefault((root.ctypes.data, root.nbytes), root)
            return CopyMode.ARRAY
        return CopyMode.SHALLOW

    def _visit_tensor(self, path: ObjectPath, tensor: torch.Tensor) -> CopyMode | None:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not (is_dense and tensor.is_cpu) or tensor.is_conj() or tensor.is_neg():
            self.bulk.append((path, tensor))
            return None
        if tensor.is_shared():
            return None
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if not storage.resizable() and self._shared_mappings.hold(address, if_unknown=False):
            return None
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            self.bulk.append((path, tensor))
            return None
        return (
            CopyMode.TENSOR if self._fits_budget(path, tensor, address, storage.nbytes()) else None
        )

    def _fits_budget(self, path: ObjectPath, value: Any, address: int, size: int) -> bool:
        """Whether to copy this memory. All its views get one answer, and count once."""
        memory = address, size
        if memory not in self._fitting:
            fits = size <= min(limits.ARRAY_BYTES, self._bytes_left)
            self._fitting[memory] = fits and not self._is_over_budget()
            self._bytes_left -= size * self._fitting[memory]
        if not self._fitting[memory]:
            self.bulk.append((path, value))
        return self._fitting[memory]

    def _visit_structure(self, path: ObjectPath, value: Any) -> CopyMode | None:
        kind = type(value)
        base: Any = kinds.copyable_base(kind)
        if base is None:
            return None
        if kind is not base and issubclass(kind, Dataset):
            self._in_data = False
        elif self._is_over_budget() or (base is object and kinds.is_sentinel(value)):
            self.bulk.append((path, value))
            self._visit_records(value)
            return None
        in_data, mode = self._in_data, CopyMode.STRUCTURE
        if hasattr(base, "__len__"):
            found = self._visit_items(path, value, base)
            if found is None or kind in _PLAIN:
                return found
        self._in_data = in_data
        if kind is not base and kind not in self.classes:
            self._visit_class(kind)
        for name, held in kinds.attributes_of(value):
            self._add(path, ".{}", name, held)
        return mode

    def _visit_items(self, path: ObjectPath, container: Any, base: Any) -> CopyMode | None:
        length, is_dict = base.__len__(container), issubclass(base, dict)
        values = base.values if is_dict else base.__iter__
        first = next(iter(values(container)), None)
        keys = base.keys(container) if is_dict else range(length)
        if issubclass(type(first), Dataset) or is_generator(first):
            if type(container) in (list, dict) and self._should_defer([*values(container)]):
                self.deferred[id(container)] = path
                outlines = map(kinds.outline, values(container))
                for key in dict(zip(outlines, keys, strict=True)).values():  # one of each kind
                    self._add(path, "[{!r}]", key, container[key])
                return CopyMode.ON_DEMAND
        elif length > limits.DEEP_ITEMS or (
            length > limits.FEW_ITEMS and length > self._pointers_left
        ):
            return self._visit_long(path, container, base, is_flat=type(first) in kinds.ATOMS)
        elif kinds.holds_only_constants(values, container):
            self._pointers_left -= length * (4 if type(first) is tuple else 1)
            if base is tuple or type(container) in _PLAIN:
                return None if base is tuple else CopyMode.SHALLOW
            self.shallow.add(id(container))
            return CopyMode.STRUCTURE
        elif not callable(first):
            self._in_data |= length > limits.FEW_ITEMS
            if length > limits.FEWEST_SHARED and self._is_over_budget(len(self._queue) + length):
                return self._visit_long(path, container, base, is_flat=False)
        for key, item in list(zip(keys, values(container), strict=True)):
            self._add(path, "[{!r}]", key, item)
        return CopyMode.STRUCTURE

    def _visit_long(
        self, path: ObjectPath, container: Any, base: Any, is_flat: bool
    ) -> CopyMode | None:
        """Plans a container whose items stay shared. It is copied itself unless it is too long."""
        length = base.__len__(container)
        is_dataset = len(path) == 1 and type(container) is not base
        copied = is_dataset or (self.copy_long_lists and base is list)
        # A list of None is a cache that workers will fill.
        copied = copied or (type(container) is list and is_flat and _is_blank(container))
        copied = copied or (length <= limits.SHALLOW_ITEMS and self._pointers_fit_budget(length))
        if not is_flat:
            self._visit_records(container)
        if not (copied and is_flat):
            self.bulk.append((path, container))
        if not copied or base is tuple:
            return None
        if is_flat and type(container) in _PLAIN:
            return CopyMode.SHALLOW
        self.shallow.add(id(container))
        self._pointers_left -= 10 * length  # each item is looked up, in case it has a copy
        return CopyMode.STRUCTURE

    def _visit_records(self, shared: Any) -> None:
        """Notes the classes of the first few objects in shared data, whose methods may run."""
        if self._record_looks_left <= 0:
            return
        self._record_looks_left -= 1
        found = [shared]
        for each in itertools.islice(found, limits.FEW_ITEMS):
            kind = type(each)
            if kind not in _PLAIN and is_user_class(kind):
                self.record_classes.update(kind.__mro__)
                self._visit_class(kind)
                found += (held for _, held in kinds.attributes_of(each))
            if issubclass(kind, kinds.CONTAINERS):
                found += itertools.islice(kinds.items_of(each), limits.FEWEST_SHARED)

    def _pointers_fit_budget(self, count: int) -> bool:
        fits = count <= self._pointers_left
        self._pointers_left -= count * fits
        return fits

    def _should_defer(self, datasets: list[Any]) -> bool:
        """Whether copying them all would take long, and none seems to hold an open file."""
        if not self._may_defer or len(datasets) <= limits.FEW_ITEMS:
            return False
        first = CopyPlan({"": datasets[0]}, False, 0, parent=self)
        last = CopyPlan({"": datasets[-1]}, False, 0, parent=self, known=first.seen)
        objects = last._allowance - last._objects_left
        return objects * len(datasets) > self._allowance and not last.handles

    def _visit_class(self, kind: type) -> None:
        for each in kind.__mro__:
            if each in self.classes or kinds.package_of(each) in ("builtins", "torch", "typing"):
                continue
            self.classes[each] = None
            rebind_in_class(each)
            self.method_caches |= {c: c.cache_info().currsize for c in kinds.caches_on(each)}
        self.classes[kind] = None


def _is_own_c_buffer(value: Any) -> bool:
    """Whether it is a ctypes object that owns its memory, unlike multiprocessing's arrays."""
    return issubclass(type(value), ctypes.Array | ctypes.Structure) and bool(value._b_needsfree_)


def _is_blank(items: list[Any]) -> bool:
    return all(item is None for item in items[:: len(items) // limits.FEW_ITEMS + 1][1:])
