"""Chooses the kind of state for an object. None means that workers use the object itself."""

import array
import asyncio
import copy
import ctypes
import enum
import functools
import io
import mmap
import queue
import sqlite3
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from . import arrays, functions, kinds, resources, sharing
from .arrays import Copied
from .generators import is_generator_class
from .libraries import has_shared_objects, home_of, is_exempt
from .memory import Memory
from .random_patches import HIDDEN_GENERATOR, ThreadRandom, ThreadRandomState
from .resources import Opaque, Unusable
from .states import Budget, Immutable, Rebuilt, State, container_state

Capture = Callable[[Any, Budget], State | None]

_C_DATA: Any = ctypes.Array.__base__
_DICT_VIEWS: Any = {}.keys(), {}.values(), {}.items()
_PROCESS_WIDE = {id(each) for each in (sys.modules, sys.path, sys.meta_path, sys.stdin)}


def is_shared(value: Any) -> bool:
    return id(value) in sharing.objects or id(value) in _PROCESS_WIDE


def state_of(value: Any, budget: Budget) -> State | None:
    return None if is_shared(value) else _capture_for(type(value))(value, budget)


def _shared(value: Any, budget: Budget) -> None:
    return None


def _built_in_method(method: Any, budget: Budget) -> State | None:
    if method.__self__ is None or isinstance(method.__self__, type | types.ModuleType):
        return None
    if type(method.__self__).__name__.startswith(("PyCapsule", "pybind11")):  # only a function
        return None
    return Immutable(method, getattr, method.__self__, method.__name__)


def _generator(generator: Any, budget: Budget) -> State | None:
    if generator is HIDDEN_GENERATOR or type(generator) is ThreadRandomState:
        return Rebuilt(generator, ThreadRandomState)
    if not isinstance(generator, torch.Generator):
        return Copied(generator, copy.deepcopy, budget)
    if generator._cdata == torch.default_generator._cdata:  # type: ignore[attr-defined]
        return None
    return Copied(generator, lambda x: torch.Generator(x.device).set_state(x.get_state()), budget)


def _c_data(value: Any, budget: Budget) -> State | None:
    if callable(value) or isinstance(value, ctypes._Pointer | ctypes.c_void_p):
        return Opaque(value)
    if not value._b_needsfree_:  # as multiprocessing's values and arrays are
        return None

    def make(data: bytes, attributes: dict[str, Any]) -> Any:
        twin = type(value).from_buffer_copy(data)
        vars(twin).update(attributes)
        return twin

    return Rebuilt(value, make, bytes(value), dict(vars(value)))


def _buffer(value: Any, budget: Budget) -> State:
    return Copied(value, copy.copy, budget, memoryview(value).nbytes, bytes)


def _in_memory_file(file: Any, budget: Budget) -> State | None:
    return None if file.closed else Copied(file, copy.copy, budget)


def _weak_container(container: Any, budget: Budget) -> State:
    items = container.items() if hasattr(container, "items") else container
    return Rebuilt(container, type(container), list(items))


def _memory_view(view: memoryview, budget: Budget) -> State | None:
    return None if view.readonly else Rebuilt(view, memoryview, np.asarray(view))


_EXACT: dict[type, Capture] = {
    **dict.fromkeys((list, tuple, set, dict, defaultdict, OrderedDict), container_state),
    **dict.fromkeys((types.BuiltinMethodType, types.MethodWrapperType), _built_in_method),
    **dict.fromkeys((classmethod, staticmethod), lambda x, _: Immutable(x, type(x), x.__func__)),
    **dict.fromkeys((weakref.ref, weakref.WeakMethod, *weakref.ProxyTypes), resources.weak_state),
    **dict.fromkeys((weakref.WeakValueDictionary, weakref.WeakKeyDictionary), _weak_container),
    **dict.fromkeys((io.FileIO, io.BufferedReader, io.TextIOWrapper), resources.file_state),
    **dict.fromkeys((io.BufferedWriter, io.BufferedRandom), resources.file_state),
    **dict.fromkeys((io.BytesIO, io.StringIO), _in_memory_file),
    **dict.fromkeys((bytearray, array.array), _buffer),
    **dict.fromkeys((types.CodeType, types.FrameType, types.TracebackType), _shared),
    **dict.fromkeys((types.GetSetDescriptorType, types.MemberDescriptorType), _shared),
    **dict.fromkeys(map(type, (threading.Lock(), threading.RLock())), resources.Lock),
    **dict.fromkeys(map(type, _DICT_VIEWS), resources.dict_view_state),
    weakref.WeakSet: _weak_container,
    memoryview: _memory_view,
    frozenset: lambda x, _: None if kinds.is_flat(x) else Rebuilt(x, frozenset, list(x)),
    types.MappingProxyType: lambda x, _: Rebuilt(x, types.MappingProxyType, dict(x)),
    types.GeneratorType: lambda x, _: Unusable(x, "a generator") if x.gi_frame else None,
    types.FunctionType: functions.function_state,
    types.MethodType: functions.method_state,
    types.CellType: functions.Cell,
    kinds.CACHE: functions.cache_state,
    threading.Condition: lambda x, _: Rebuilt(x, threading.Condition, x._lock),
    queue.SimpleQueue: lambda x, _: Opaque(x) if x.qsize() else Rebuilt(x, queue.SimpleQueue),
    ThreadPoolExecutor: resources.executor_state,
    Memory: lambda memory, _: arrays.Block(memory),
}
_BY_BASE: tuple[tuple[Any, Capture], ...] = (
    ((type, types.ModuleType, enum.Enum, str, bytes, int, float, complex), _shared),
    (np.ndarray, arrays.array_state),
    (torch.Tensor, arrays.tensor_state),
    (functools.partial, functions.partial_state),
    (property, functions.property_state),
    (threading.local, resources.Local),
    (threading.Thread, resources.thread_state),
    (sqlite3.Connection, resources.Connection),
    (sqlite3.Cursor, resources.cursor_state),
    (io.BufferedReader, resources.file_state),
    (mmap.mmap, resources.mmap_state),
    (ctypes.CDLL, lambda x, _: Opaque(x)),
)


@kinds.per_class
def _capture_for(kind: type) -> Capture:
    if kind in _EXACT:
        return _EXACT[kind]
    if is_generator_class(kind) and kind is not ThreadRandom:
        return _generator
    if issubclass(kind, asyncio.BaseEventLoop):
        return resources.EventLoop
    if (kinds.package_of(kind), kind.__name__) == ("h5py", "File"):
        return resources.hdf5_state
    if issubclass(kind, _C_DATA):  # whose module is whichever first asked for its class
        return _c_data
    if has_shared_objects(kind) and not issubclass(kind, torch.utils.data.Dataset):
        return _shared
    capture = next((each for bases, each in _BY_BASE if issubclass(kind, bases)), None)
    names = {f"{kinds.package_of(each)}.{each.__name__}" for each in kind.__mro__}
    if names & {"pandas.DataFrame", "pandas.Series"}:
        return arrays.Frame
    if "PIL.Image" in names:
        return arrays.image_state
    if any(each.__name__ == "DecompressReader" for each in kind.__mro__):
        return resources.decompressing_state
    if kind.__name__ == "ImagingCore":
        return arrays.pixels_state
    if capture is None and kinds.copyable_base(kind):
        capture = resources.object_state
    elif capture is None:
        is_code = any("__call__" in vars(each) or "__get__" in vars(each) for each in kind.__mro__)
        capture = _shared if is_code else resources.compiled_state
    return _unless_singleton(kind, capture) if is_exempt(home_of(kind)) else capture


def _unless_singleton(kind: type, capture: Capture) -> Capture:
    """A library compares the objects that it keeps as constants with `is`."""
    homes = kinds.instance_dict(sys.modules.get(kind.__module__)), vars(kind)
    constants = {id(x): x for names in homes for x in list(names.values()) if type(x) is kind}
    if not constants:
        return capture
    return lambda value, budget: None if id(value) in constants else capture(value, budget)
