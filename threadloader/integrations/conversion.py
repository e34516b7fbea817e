"""convert(): a copy of a loader that other code built, on threads."""

from functools import cache
from typing import Any, TypeVar, overload

from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..isolation.kinds import instance_dict, is_instance, package_of, slots_of
from ..loader import DataLoader

T = TypeVar("T")

_WRAPPER_DEPTH = 4  # attributes and list items between a wrapper and its loader
_MOST_ITEMS = 64  # a longer list is data, and not a pipeline's stages


@overload
def convert(loader: TorchLoader[T]) -> DataLoader[T]: ...
@overload
def convert(loader: T) -> T: ...
def convert(loader: Any) -> Any:
    """Returns a copy of `loader` that runs on threads, with the same dataset and settings.

    A subclass keeps its own methods. A wrapper, such as timm's PrefetchLoader or webdataset's
    WebLoader, comes back as a copy around converted loaders.
    """
    converted = _convert_within(loader, _WRAPPER_DEPTH, {})
    if converted is None:
        raise TypeError(
            "loader must be a torch DataLoader or an object that holds one, "
            f"got {type(loader).__qualname__}"
        )
    return converted


def _convert_within(value: Any, depth: int, done: dict[int, Any]) -> Any:
    """Returns `value` with its loaders converted, or None if it holds none."""
    if id(value) not in done:
        done[id(value)] = None  # what a cycle finds
        # By type(), since Accelerate's wrappers claim the class of the loader inside them.
        if issubclass(type(value), TorchLoader):
            done[id(value)] = _convert_loader(value)
        elif depth:
            done[id(value)] = _convert_wrapper(value, depth - 1, done)
    return done[id(value)]


def _convert_wrapper(wrapper: Any, depth: int, done: dict[int, Any]) -> Any:
    kind = type(wrapper)
    parts: dict[Any, Any]
    if kind in (list, tuple, dict):
        if len(wrapper) > _MOST_ITEMS:
            return None
        parts = dict(wrapper if kind is dict else enumerate(wrapper))
    elif hasattr(kind, "__iter__") and kind.__new__ is object.__new__ and not slots_of(kind):
        parts = dict(instance_dict(wrapper))
    else:
        return None
    found = {key: _convert_within(part, depth, done) for key, part in parts.items()}
    found = {key: part for key, part in found.items() if part is not None}
    if not found:
        return None
    parts |= found
    if kind in (list, tuple, dict):
        return parts if kind is dict else kind(parts.values())
    twin = object.__new__(kind)  # copy.copy() fails on Accelerate's wrappers
    vars(twin).update(parts)
    if is_instance(twin, "accelerate.data_loader", "DataLoaderAdapter"):
        twin._update_state_dict()  # it answers state_dict() from a copy
    return twin


def _convert_loader(loader: TorchLoader[Any]) -> DataLoader[Any]:
    if isinstance(loader, DataLoader):
        return loader
    kind: Any = type(loader)
    if (package_of(kind), kind.__name__) == ("torchdata", "StatefulDataLoader"):
        # Ours has the two methods that it adds, but not its format.
        if getattr(loader, "next_iter_state", None):
            raise ValueError("loader holds a state of torchdata's, which ours cannot resume from")
        return DataLoader._copy_of(loader, {})
    _require_torchs_iterator(kind)
    ours = DataLoader if kind is TorchLoader else threaded_subclass(kind)
    twin: DataLoader[Any] = ours._copy_of(loader, {})
    for name, value in list(vars(twin).items()):
        if isinstance(value, _BaseDataLoaderIter):  # as timm's MultiEpochsDataLoader keeps one
            vars(twin)[name] = TorchLoader.__iter__(twin)
    return twin


def _require_torchs_iterator(kind: type) -> None:
    for each in kind.__mro__[: kind.__mro__.index(TorchLoader)]:
        code = getattr(vars(each).get("_get_iterator"), "__code__", None)
        if code and not {"super", "_get_iterator"} <= set(code.co_names):
            raise TypeError(
                f"loader cannot be converted: {each.__qualname__}._get_iterator does not go "
                "through super(), so it starts workers of its own. install() reaches LitData's."
            )


@cache
def threaded_subclass(kind: Any) -> Any:
    """Puts our loader between the subclass `kind` and torch's, where its super() calls arrive."""

    class Threaded(kind, DataLoader):
        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _new_threaded, (kind,), self.__getstate__()

    Threaded.__name__, Threaded.__qualname__ = kind.__name__, kind.__qualname__
    return Threaded


def _new_threaded(kind: type) -> Any:
    return object.__new__(threaded_subclass(kind))
