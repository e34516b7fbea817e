"""install(): every torch DataLoader on threads."""

import inspect
import threading
import warnings
from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Literal

from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from ..batches.delivery import check_device
from ..engine.cores import automatic_workers
from ..engine.iterator import ThreadIterator
from ..isolation.kinds import package_of
from ..order.sampler import adapted
from ..patching import When, activate, patch
from ..settings import Options, Settings, length_of
from . import fastai, litdata, torchdata
from .accelerate import seed_ranks_of
from .takeover import ATTRIBUTE, LoaderView, Takeover

_EPOCHS_APART = 1_000_000


def install(
    *, num_workers: int | Literal["auto"] | None = None, **options: Any
) -> AbstractContextManager[object]:
    """From now on, every `torch.utils.data.DataLoader` starts threads in place of processes.

    That includes subclasses, and loaders that already exist. In a `with` statement it holds for
    the epochs that begin inside the block; convert() a loader that is to outlive it.

    Args:
        num_workers: replaces that of each loader with a map-style dataset.
        **options: those of `threadloader.DataLoader`, such as `cache` and `seed`, for every loader
            that it takes over. `shard` is not among them.
    """
    return Installation(num_workers, options).apply()


class Installation:
    """The arguments of one install(), and its choice of an iterator for each loader."""

    def __init__(self, workers: Any, options: dict[str, Any], report: Any = None) -> None:
        """`report` is given a loader, its settings and its history, as its iterator starts."""
        if not (workers in (None, "auto") or type(workers) is int and workers >= 0):
            raise ValueError(f'num_workers must be an int from 0 up or "auto", got {workers!r}')
        checked = replace(Options(**options), device=check_device(options.get("device")))
        if checked.shard:
            raise ValueError("install() cannot take shard=True, since a loader's sampler is fixed")
        self._workers, self._report = workers, report
        self._options = {name: getattr(checked, name) for name in options}
        self._loaders = Counter[object]()

    def apply(self) -> ExitStack:
        def get_iterator(loader: Any) -> Any:
            if _has_own_threads(loader):
                return _MultiProcessingDataLoaderIter(loader)
            takeover = self._take_over(loader)
            return ThreadIterator(loader, takeover.control, partial(_view, takeover))

        get_iterator.installation = self  # type: ignore[attr-defined]
        activate(When.INSTALL)
        undo = ExitStack()
        for kind, name, replacement in (
            (TorchLoader, "_get_iterator", get_iterator),
            (_BaseDataLoaderIter, "__init__", self._watching(_BaseDataLoaderIter.__init__)),
        ):
            undo.callback(setattr, kind, name, getattr(kind, name))
            setattr(kind, name, replacement)
        return undo

    def stand_in_for(self, kind: type, loader: Any, *more: Any) -> ThreadIterator | None:
        """Returns our iterator in the place of one that a library makes itself, if it knows it."""
        name = package_of(kind), kind.__name__
        if kind is _MultiProcessingDataLoaderIter and fastai.is_fastais(loader):
            return fastai.iterator_for(loader, self._take_over(loader))
        if name == litdata.ITERATOR:
            return litdata.LitDataIterator(loader, self._take_over(loader))
        if name in torchdata.ITERATORS:
            takeover = self._take_over(loader)
            if torchdata.can_stand_in(loader, takeover, *more):
                return torchdata.StatefulIterator(loader, takeover, *more)
        return None

    def _take_over(self, loader: Any) -> Takeover:
        takeover = Takeover.of(loader)
        if takeover is None or takeover.installation is not self:
            workers = automatic_workers() if self._workers == "auto" else self._workers
            takeover = Takeover(loader, self, self._options, workers)
            if self._options.get("seed") is not None:
                takeover.control.history.epochs_begun = self._first_epoch_of(loader)
            takeover.control.seed_ranks = seed_ranks_of(loader)
            vars(loader).pop(ATTRIBUTE, None)
            if self._options or self._report:  # otherwise nothing need outlast an epoch
                vars(loader)[ATTRIBUTE] = takeover
        if self._options.get("on_error") == "skip":
            activate(When.LOADER)  # frameworks must hear of the skipped samples
        return takeover

    def _first_epoch_of(self, loader: Any) -> int:
        """Gives each further loader over like data epochs with other numbers.

        With a seed, a program that builds its loader anew for each epoch would repeat the first.
        """
        like = type(loader.dataset), length_of(loader.dataset), type(loader._index_sampler)
        self._loaders[like] += 1
        return (self._loaders[like] - 1) * _EPOCHS_APART

    def _watching(self, start: Any) -> Any:
        """Wraps the constructor of torch's base iterator, from which all others derive."""
        start = inspect.unwrap(start)

        @wraps(start)
        def start_and_watch(iterator: Any, loader: Any) -> None:
            if not isinstance(iterator, ThreadIterator):
                _warn_of_processes(iterator, loader)
            elif self._report:
                owner = loader.viewed if isinstance(loader, LoaderView) else loader
                self._report(owner, Settings.of(loader), iterator._history)
            start(iterator, loader)

        return start_and_watch


def _view(takeover: Takeover, loader: Any) -> Any:
    return takeover.view(loader, _index_sampler=adapted(loader._index_sampler))


@patch(
    "torch.utils.data.dataloader",
    When.INSTALL,
    ["DataLoader._get_iterator", "_BaseDataLoaderIter.__init__", "_BaseDataLoaderIter.__new__"],
    without="loaders would start processes",
)
def _intercept_iterators(_: Any) -> None:
    """torch starts its processes in the first. The second warns of a subclass that starts its own.
    Both are put back when a `with` block ends. The third stays, and does nothing outside one: it
    answers when fastai, LitData or torchdata makes an iterator itself."""

    def new(kind: type, *args: Any, **_: Any) -> Any:
        installation = getattr(TorchLoader._get_iterator, "installation", None)
        ours = installation.stand_in_for(kind, *args) if installation and args else None
        return object.__new__(kind) if ours is None else ours

    _BaseDataLoaderIter.__new__ = staticmethod(new)  # type: ignore[assignment]


def _has_own_threads(loader: Any) -> bool:
    """Whether its workers are threads that share the dataset, as MONAI's can be."""
    worker = getattr(loader.multiprocessing_context, "Process", object)
    return bool(loader.num_workers) and issubclass(worker, threading.Thread)


def _warn_of_processes(iterator: Any, loader: Any) -> None:
    if loader.num_workers and not _has_own_threads(loader):
        kind, reason = type(loader), "which makes an iterator of its own"
        if (package_of(type(iterator)), type(iterator).__name__) in torchdata.ITERATORS:
            reason = "whose state, or that of its dataset, needs torchdata's own iterator"
        warnings.warn(
            f"threadloader.install() does not reach {kind.__module__}.{kind.__qualname__}, "
            f"{reason}. It works as before, with its own workers.",
            stacklevel=3,
        )
