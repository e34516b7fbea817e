"""install(): every torch DataLoader on threads."""

from contextlib import AbstractContextManager, ExitStack

from torch.utils import data

from ..epochs.iterator import ThreadIterator


def install() -> AbstractContextManager[object]:
    """From now on, every `torch.utils.data.DataLoader` starts threads in place of processes.

    That includes subclasses, and loaders that already exist. In a `with` statement it holds for
    the epochs that begin inside the block; convert() a loader that is to outlive it.
    """
    undo = ExitStack()
    undo.callback(setattr, data.DataLoader, "_get_iterator", data.DataLoader._get_iterator)
    data.DataLoader._get_iterator = lambda self: ThreadIterator(self)  # type: ignore[method-assign]
    return undo
