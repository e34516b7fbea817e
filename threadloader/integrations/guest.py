"""Runs a loader on threads without making it one of ours."""

from typing import Any

from ..epochs.history import History
from ..epochs.iterator import ThreadIterator
from ..loader import DataLoader

# Our own arguments, with their defaults.
OPTIONS = {
    "device": None,
    "memory_format": None,
    "native": None,
    "seed": None,
    "on_error": "raise",
    "isolation": "auto",
}


class _WithDefaults:
    """A subclass may have a `device` or a `seed` that means something else."""

    def __init__(self, loader: Any) -> None:
        vars(self).update(OPTIONS, _loader=loader)

    def __getattr__(self, name: str) -> Any:
        try:
            return getattr(self._loader, name)
        except AttributeError:
            return getattr(DataLoader, name)


class _GuestIterator(ThreadIterator):
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """torch's own __iter__ calls this for persistent workers, with the bare loader."""
        if not (first_iter or self.is_reusable):  # closed by an error, or inherited through fork
            self._crew, self._feed, self._closed, first_iter = None, None, False, True
        super()._reset(_WithDefaults(loader), first_iter)


def iterator_on_threads(loader: Any) -> ThreadIterator:
    """Takes the place of torch's `DataLoader._get_iterator`."""
    loader.check_worker_number_rationality()
    return _GuestIterator(loader, History())
