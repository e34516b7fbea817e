"""Inspects objects without running their code, and tells which of them can be copied."""

import collections
import enum
import functools
import io
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from torch.utils.data import Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, object})
CONTAINERS = (list, dict, set, collections.deque, tuple)
CACHE: Any = functools._lru_cache_wrapper
_WRAPPERS = (types.FunctionType, types.MethodType, functools.partial, CACHE)
_LOCKS = (
    *(type(threading.Lock()), type(threading.RLock())),
    *(threading.Barrier, threading.Condition, threading.Event, threading.Semaphore),
)

# Built-in types whose whole state we can read and write, and so that of their subclasses.
_BASES = (
    collections.OrderedDict,
    collections.defaultdict,
    collections.deque,
    types.SimpleNamespace,
    dict,
    list,
    set,
    tuple,
    object,
)
# Their objects are meant for several threads, are immutable, or wrap a resource.
_SHARED_PACKAGES = frozenset(
    {
        *("asyncio", "concurrent", "filelock", "multiprocessing", "queue", "threading"),
        *("_pyio", "bz2", "codecs", "dbm", "gzip", "lzma", "shelve", "tarfile", "tempfile"),
        *("boto3", "botocore", "fsspec", "http", "httpx", "requests", "socket", "ssl", "urllib3"),
        *("h5py", "lmdb", "pandas", "pyarrow", "subprocess", "weakref", "_weakrefset", "zipfile"),
        *("_pytest", "IPython", "logging", "os", "pathlib", "tqdm", "typing", "unittest"),
    }
)
# The training machinery, which a dataset reaches through a data module's bound methods. A user's
# subclass, such as that data module, is still copied.
_SHARED_MODULES = (
    *("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.", "wandb."),
    *("threadloader.engine.", "threadloader.epochs.", "threadloader.isolation."),
    *("torch._dynamo", "torch._ops", "torch.distributed", "torch.jit", "torch.optim"),
    *("torch.storage", "torch.utils.tensorboard", "transformers.trainer"),
)
ONE_SHOT = ("a generator", "an iterator")
_HEAP_TYPE, _IMMUTABLE_OR_ABSTRACT_C_TYPE = 1 << 9, 1 << 8 | 1 << 7


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function of a class, within a bound, since programs make classes on the fly."""
    return functools.lru_cache(maxsize=1024)(function)


def is_instance(value: Any, module: str, name: str) -> bool:
    """isinstance() for a library that may not be imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def is_frame(value: Any) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")


def items_of(container: Any) -> Iterator[Any]:
    """A built-in container's items, or a dict's values, without running a subclass's code."""
    base: Any = next(each for each in CONTAINERS if issubclass(type(container), each))
    return iter(dict.values(container)) if base is dict else base.__iter__(container)


def is_lock(value: Any) -> bool:
    """Whether it is a lock, an event or another of threading's primitives."""
    return issubclass(type(value), _LOCKS)


def is_wrapper(value: Any) -> bool:
    """Whether it is a callable that is copied only if something that it holds is."""
    return type(value) in _WRAPPERS


def holds_cache(member: Any) -> bool:
    """Whether it is a functools cache, or a method or property made from one."""
    inner = member.fget if type(member) is property else member
    return CACHE in (type(inner), type(getattr(inner, "__func__", None)))


def caches_on(kind: type) -> list[Any]:
    """Returns the functools caches among a class's own methods and properties."""
    members = (each.fget if type(each) is property else each for each in list(vars(kind).values()))
    return [member for member in members if type(member) is CACHE]


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@per_class
def copyable_base(kind: type) -> type | None:
    """The built-in type to make a copy from, or None if objects of `kind` must be shared."""
    if issubclass(kind, type | enum.Enum | types.ModuleType | _BaseDataLoaderIter):
        return None
    if not issubclass(kind, Dataset):
        for each in kind.__mro__:
            is_mixin = each is not kind and package_of(each) == "typing"
            if package_of(each) in _SHARED_PACKAGES and not is_mixin:
                return None
        if f"{kind.__module__}.".startswith(_SHARED_MODULES):
            return None
    if any(_has_hidden_state(each) for each in kind.__mro__ if each not in _BASES):
        return None
    return next(base for base in _BASES if issubclass(kind, base))


def _has_hidden_state(kind: type) -> bool:
    written_in_c = (
        not kind.__flags__ & _HEAP_TYPE
        or kind.__flags__ & _IMMUTABLE_OR_ABSTRACT_C_TYPE
        or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    )
    return bool(written_in_c) and kind.__basicsize__ > object.__basicsize__


@per_class
def slots_of(kind: type) -> tuple[Any, ...]:
    return tuple(
        member
        for each in kind.__mro__
        if "__slots__" in vars(each)
        for member in vars(each).values()
        if isinstance(member, types.MemberDescriptorType)
    )


def instance_dict(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    yield from list(instance_dict(value).items())
    for slot in slots_of(type(value)):
        try:
            yield slot.__name__, slot.__get__(value)
        except AttributeError:  # not set
            continue


def is_sentinel(value: Any) -> bool:
    """Whether an object has neither state nor methods, and so exists to be compared with `is`."""
    if callable(value) or next(attributes_of(value), None):
        return False
    names = (name for kind in type(value).__mro__ for name in vars(kind))
    return all(name.startswith("__") and name not in ("__getitem__", "__iter__") for name in names)


def describe_handle(value: Any) -> str | None:
    """Describes `value` if it is an open file or the like, with a position. Otherwise None."""
    kind = type(value)
    if issubclass(kind, io.IOBase) or is_instance(value, "tempfile", "_TemporaryFileWrapper"):
        return "an open file" if not value.closed and value.readable() else None
    if is_instance(value, "tarfile", "TarFile"):
        return None if value.closed else "an open tar file"
    if kind is types.GeneratorType:
        return "a generator" if value.gi_frame else None
    if is_instance(value, "PIL.Image", "Image"):
        return "an image whose file is still open" if getattr(value, "fp", None) else None
    for module, name, description in (
        ("sqlite3", "Connection", "a sqlite connection"),
        ("sqlite3", "Cursor", "a sqlite cursor"),
        ("socket", "socket", "a socket"),
        ("cv2", "VideoCapture", "an open video"),
        ("lmdb", "Cursor", "an LMDB cursor"),
        ("_csv", "Reader", "a CSV reader"),
    ):
        if is_instance(value, module, name):
            return description
    if hasattr(kind, "__next__") and package_of(kind) in ("pandas", "pyarrow"):
        return "an iterator"
    return None


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents


def outline(dataset: Any) -> tuple[Any, ...]:
    """Returns a key that is equal for datasets whose classes and attributes' classes are."""
    held = instance_dict(dataset).values()
    return type(dataset), *(x.__code__ if type(x) is types.FunctionType else type(x) for x in held)


def holds_only_constants(values: Any, container: Any) -> bool:
    """Whether its items are all numbers and strings, or tuples of those."""
    types_ = set(map(type, values(container)))
    if types_ == {tuple}:
        types_ = set(map(type, chain.from_iterable(values(container))))
    return types_ <= ATOMS
