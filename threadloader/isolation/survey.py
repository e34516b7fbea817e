"""Walks a dataset once and decides what each worker gets a copy of.

The walk is breadth first, so that a dataset's own attributes come before the depths of its data
when the budgets run out.
"""

import array
import functools
import io
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from . import kinds
from .generators import is_generator
from .memory import SharedMappings, owner_of, root_of
from .patching import StandIn, rebind_in_class, rebind_in_function, stand_in_for
from .random_patches import HIDDEN_GENERATOR, ThreadRandom, ThreadRandomState

DEEP_ITEMS = 2048  # a longer container is copied, but not the items in it
SHALLOW_ITEMS = 65536  # a longer container is shared
OBJECTS_IN_ALL = 60_000  # copying them delays the start of every epoch
LEAST_OBJECTS = 5000  # for each worker
ARRAY_BYTES = 16 << 20  # a larger array is shared
TOTAL_BYTES = 32 << 20  # of arrays, for each worker


class How(Enum):
    STRUCTURE = auto()  # a new object, whose attributes and items are translated in turn
    SHALLOW = auto()
    DEEP = auto()
    ARRAY = auto()
    OBJECTS = auto()  # an array of them
    TENSOR = auto()
    FRAME = auto()
    FRAME_VIEW = auto()  # a new DataFrame on the same data
    GLOBAL_GENERATOR = auto()


Path = tuple[Any, ...]  # (parent, "format", key), or (name,): spelt out only for a message


def spell(path: Path) -> str:
    parts = []
    while len(path) > 1:
        path, pattern, key = path
        parts.append(pattern.format(key))
    return path[0] + "".join(reversed(parts))


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents


class Survey:
    def __init__(self, roots: Mapping[str, Any], copy_long_lists: bool, copies: int = 1) -> None:
        """`copy_long_lists` is for streams, which often shuffle a list of any length in place."""
        self.copied: dict[int, tuple[Any, How]] = {}
        self.seen: dict[int, Any] = {}
        self.shallow: set[int] = set()  # containers whose items are shared
        self.roots: dict[tuple[int, int], np.ndarray] = {}  # of copied arrays, by address and size
        self.iterators: dict[int, Path] = {}
        self.uncopied: set[int] = set()  # filled by Copy, where copying fails
        self.bulk: list[tuple[Path, Any]] = []  # shared, although a worker could change it
        self.handles: list[tuple[Path, str]] = []
        self.generators: list[Any] = []
        self.functions: list[types.FunctionType] = []
        self.method_caches: dict[Any, int] = {}  # lru_caches on those classes, with their sizes
        self.classes: dict[type, None] = {}
        self._copy_long_lists = copy_long_lists
        self._most_objects = max(OBJECTS_IN_ALL // copies, LEAST_OBJECTS)
        self._shared_mappings = SharedMappings()
        self._bytes_left = TOTAL_BYTES
        self._paid_for: dict[tuple[int, int], bool] = {}
        self._queue: deque[tuple[Path, Any]] = deque(((name,), v) for name, v in roots.items())
        while self._queue:
            self._visit(*self._queue.popleft())

    def _add(self, parent: Path, pattern: str, key: Any, value: Any) -> None:
        if type(value) not in kinds.ATOMS:
            self._queue.append(((parent, pattern, key), value))

    def _visit(self, path: Path, value: Any) -> None:
        kind = type(value)
        if kind in kinds.ATOMS or id(value) in self.seen:
            return
        if issubclass(kind, StandIn | ThreadRandom) or stand_in_for(value) is not value:
            return
        self.seen[id(value)] = value
        if self._visit_callable(path, value):
            return
        how = self._visit_data(path, value)
        if how is not None:
            self.copied[id(value)] = value, how

    def _visit_callable(self, path: Path, value: Any) -> bool:
        kind = type(value)
        if kind is types.FunctionType:
            rebind_in_function(value)
            self.functions.append(value)
            for name, held in closure_of(value):
                if is_generator(held) or type(held) is types.FunctionType:
                    self._add(path, " (its variable {})", name, held)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._add(path, ".{}", "__self__", value.__self__)
        elif kind is functools.partial:
            for name in ("func", "args", "keywords"):
                self._add(path, ".{}", name, getattr(value, name))
        elif kind is functools._lru_cache_wrapper:
            self._add(path, ".{}", "__wrapped__", value.__wrapped__)
        else:
            return False
        return True

    def _visit_data(self, path: Path, value: Any) -> How | None:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            return self._visit_array(path, value)
        if issubclass(kind, torch.Tensor):
            return self._visit_tensor(path, value)
        if is_generator(value):
            return self._visit_generator(value)
        if kinds.is_frame(value):
            fits = self._afford(path, value, id(value), 8 * value.size)
            if fits:  # the objects in its cells are shared all the same
                self.bulk.append((path, value))
            return How.FRAME if fits else How.FRAME_VIEW
        if kind in (bytearray, array.array):
            size = memoryview(value).nbytes
            return How.SHALLOW if self._afford(path, value, id(value), size) else None
        if kind in (io.BytesIO, io.StringIO):
            return None if value.closed else How.SHALLOW  # which copies on write
        if description := kinds.describe_handle(value):
            self.handles.append((path, description))
            return None
        if kinds.is_instance(value, "PIL.Image", "Image"):
            size = 4 * value.width * value.height
            return How.DEEP if self._afford(path, value, id(value), size) else None
        if kinds.is_instance(value, "tokenizers", "Tokenizer"):
            return How.DEEP  # each call rewrites its padding and truncation
        if kind is types.GeneratorType:  # one that has ended
            return None
        if hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools"):
            self.iterators[id(value)] = path
            # The others hold iterators, which a shallow copy would go on sharing.
            return How.SHALLOW if kind.__name__.endswith("_iterator") else How.DEEP
        return self._visit_structure(path, value)

    def _visit_generator(self, value: Any) -> How | None:
        if type(value) is torch.Generator and value._cdata == torch.default_generator._cdata:  # type: ignore[attr-defined]
            return None  # the worker's draws from it reach its own stream anyway
        if value is HIDDEN_GENERATOR or type(value) is ThreadRandomState:
            return How.GLOBAL_GENERATOR
        self.generators.append(value)
        return How.DEEP

    def _visit_array(self, path: Path, values: np.ndarray) -> How | None:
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
        if not self._afford(path, values, root.ctypes.data, root.nbytes):
            return None
        if values.dtype == object and values.size <= DEEP_ITEMS:
            for place, item in enumerate(values.flat):
                self._add(path, ".flat[{}]", place, item)
            return How.OBJECTS
        if root.dtype.hasobject:
            self.bulk.append((path, values))
        elif type(values) is np.ndarray and root.flags.forc:
            self.roots.setdefault((root.ctypes.data, root.nbytes), root)
            return How.ARRAY
        return How.SHALLOW

    def _visit_tensor(self, path: Path, tensor: torch.Tensor) -> How | None:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return None
        if not tensor.is_cpu or tensor.is_shared() or tensor.is_conj() or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if not storage.resizable() and self._shared_mappings.hold(address, if_unknown=False):
            return None
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            self.bulk.append((path, tensor))
            return None
        return How.TENSOR if self._afford(path, tensor, address, storage.nbytes()) else None

    def _afford(self, path: Path, value: Any, address: int, size: int) -> bool:
        """Views of one piece of memory are all copied, at one price, or all shared."""
        memory = address, size
        if memory not in self._paid_for:
            self._paid_for[memory] = size <= min(ARRAY_BYTES, self._bytes_left)
            self._bytes_left -= size * self._paid_for[memory]
        if not self._paid_for[memory]:
            self.bulk.append((path, value))
        return self._paid_for[memory]

    def _visit_structure(self, path: Path, value: Any) -> How | None:
        kind = type(value)
        base: Any = kinds.copyable_base(kind)
        if base is None:
            return None
        over_budget = len(self.copied) >= self._most_objects and not issubclass(kind, Dataset)
        if over_budget or (base is object and kinds.is_sentinel(value)):
            self.bulk.append((path, value))
            return None
        if hasattr(base, "__len__"):
            if not self._visit_items(path, value, base):
                return None
            if base is tuple and all(type(item) in kinds.ATOMS for item in value):
                return None
        if kind is not base and kind not in self.classes:
            self._visit_class(kind)
        for name, held in kinds.attributes_of(value):
            self._add(path, ".{}", name, held)
        return How.STRUCTURE

    def _visit_items(self, path: Path, container: Any, base: Any) -> bool:
        """False if the container is too long to copy."""
        length, is_dict = base.__len__(container), issubclass(base, dict)
        if length > DEEP_ITEMS:
            first = next(iter(base.values(container) if is_dict else base.__iter__(container)))
            if not issubclass(type(first), Dataset):
                is_dataset = len(path) == 1 and type(container) is not base
                copied = length <= SHALLOW_ITEMS or is_dataset
                copied |= self._copy_long_lists and base is list
                if not copied or type(first) not in kinds.ATOMS:
                    self.bulk.append((path, container))
                self.shallow.add(id(container))
                return copied and base is not tuple
        for key, item in list(
            base.items(container) if is_dict else enumerate(base.__iter__(container))
        ):
            self._add(path, "[{!r}]", key, item)
        return True

    def _visit_class(self, kind: type) -> None:
        for each in kind.__mro__:
            if each in self.classes or kinds.package_of(each) in ("builtins", "torch", "typing"):
                continue
            self.classes[each] = None
            rebind_in_class(each)
            for member in list(vars(each).values()):
                function = (
                    member.__func__ if type(member) in (staticmethod, classmethod) else member
                )
                if type(function) is types.FunctionType:
                    rebind_in_function(function)
                cache = member.fget if type(member) is property else member
                if type(cache) is functools._lru_cache_wrapper:
                    self.method_caches[cache] = cache.cache_info().currsize
        self.classes[kind] = None
