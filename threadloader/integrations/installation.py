"""install(): every torch DataLoader on threads."""

import inspect
import warnings
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import Any

from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..epochs.iterator import ThreadIterator


def install() -> AbstractContextManager[object]:
    """From now on, every `torch.utils.data.DataLoader` starts threads in place of processes.

    That includes subclasses, and loaders that already exist. In a `with` statement it holds for
    the epochs that begin inside the block; convert() a loader that is to outlive it.
    """
    undo = ExitStack()
    for kind, name, replacement in (
        (TorchLoader, "_get_iterator", lambda self: ThreadIterator(self)),
        (_BaseDataLoaderIter, "__init__", _warning_of_processes(_BaseDataLoaderIter.__init__)),
    ):
        undo.callback(setattr, kind, name, getattr(kind, name))
        setattr(kind, name, replacement)
    return undo


def _warning_of_processes(start: Any) -> Any:
    """Makes torch's base iterator warn when a loader starts processes after all.

    A subclass with an iterator of its own, such as torchdata's, still derives it from torch's base.
    Its state_dict() or other extras live in that iterator, so ours cannot take its place.
    """
    start = inspect.unwrap(start)

    @wraps(start)
    def start_and_warn(iterator: Any, loader: Any) -> None:
        kind = type(loader)
        has_own_iterator = kind._get_iterator is not TorchLoader._get_iterator
        if loader.num_workers and has_own_iterator and not isinstance(iterator, ThreadIterator):
            warnings.warn(
                f"threadloader.install() does not reach {kind.__module__}.{kind.__qualname__}, "
                "which starts worker processes of its own. Use threadloader.DataLoader in its "
                "place: it has state_dict() and load_state_dict() too.",
                stacklevel=2,
            )
        start(iterator, loader)

    return start_and_warn
