"""Opacus rebuilds a loader as torch's own, which forks. These patches put ours back.

They also keep the optimiser's steps with the batches under its BatchMemoryManager.
"""

import copy
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader as TorchLoader

from ..epochs.order import Delivered
from ..isolation.kinds import is_instance
from ..isolation.patching import divert, once
from .base import ControlledLoader
from .subclasses import threaded_subclass

_MANAGER = "opacus.utils.batch_memory_manager"
# Each takes `data_loader`, and returns a new one.
_REBUILDERS = (
    "opacus.data_loader:DPDataLoader.from_data_loader",
    "opacus.data_loader:switch_generator",
    f"{_MANAGER}:wrap_data_loader",
)
_REMEDY = "or pass the loader that Opacus returns to threadloader.convert()"

_patched: set[str] = set()  # the names of the functions


class OpacusHook:
    """Warns when Opacus rebuilds a loader in a way that no patch covers.

    Every such rebuilding reads `multiprocessing_context`, which is how it is noticed.
    """

    @property
    def multiprocessing_context(self) -> Any:
        caller = sys._getframe(1)
        by_opacus = str(caller.f_globals.get("__name__")).startswith("opacus.")
        if by_opacus and caller.f_code.co_name not in _patched:
            warnings.warn(
                "Opacus is rebuilding this loader as torch's, with worker processes and without "
                f"threadloader's options. Import opacus before you build the loader, {_REMEDY}.",
                stacklevel=2,
            )
        return TorchLoader.multiprocessing_context.fget(self)  # type: ignore[attr-defined]

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        TorchLoader.multiprocessing_context.fset(self, context)  # type: ignore[attr-defined]


def patch_opacus() -> None:
    """Applies the patches, if Opacus has been imported."""
    if "opacus" in sys.modules:
        _apply_patches()


@once
def _apply_patches() -> None:
    for name in _REBUILDERS:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):  # in another version; the hook then warns
            continue
        _wrap(getattr(found, "__func__", found))
        _patched.add(found.__name__)


def _wrap(function: Any) -> None:
    signature = inspect.signature(function)

    def rebuild(*args: Any, **kwargs: Any) -> Any:
        rebuilt = inspect.unwrap(function)(*args, **kwargs)
        source = signature.bind(*args, **kwargs).arguments.get("data_loader")
        if not isinstance(source, ControlledLoader):
            return rebuilt
        plain = source._with_arguments_of(rebuilt)
        if _is_splitting(rebuilt.batch_sampler):  # made anew for each epoch, so the source counts
            plain._epoch_control = source._epoch_control
        if type(rebuilt) in (TorchLoader, type(plain)):  # ours may stand under torch's name
            return plain
        kinds: Any = type(rebuilt), type(plain)
        loader = object.__new__(threaded_subclass(*kinds))
        vars(loader).update(vars(plain))
        return loader

    divert(function, lambda: rebuild)


def signalling(sampler: Any) -> Any:
    """Returns the sampler, or for BatchMemoryManager's one that signals on delivery."""
    return _SignallingSampler(sampler) if _is_splitting(sampler) else sampler


def _is_splitting(sampler: Any) -> bool:
    return is_instance(sampler, _MANAGER, "BatchSplittingSampler")


class _Piece(list[int]):
    """The indices of a physical batch."""

    is_last = True  # of its logical batch


class _SignallingSampler:
    """Tells the optimiser whether to step when a batch arrives, and not when it is drawn.

    A resume draws batches that it does not deliver, and so does `on_error="skip"`.
    """

    def __init__(self, splitting: Any) -> None:
        self.sampler, self._optimizer = copy.copy(splitting), splitting.optimizer
        self.sampler.optimizer = self
        self._is_last = True

    def signal_skip_step(self, do_skip: bool = True) -> None:
        self._is_last = not do_skip

    def __iter__(self) -> Iterator[_Piece]:
        # A loop that has broken off may have left a signal.
        getattr(self._optimizer, "_step_skip_queue", []).clear()
        for indices in self.sampler:
            piece = _Piece(indices)
            piece.is_last = self._is_last
            yield piece

    def __len__(self) -> int:
        return len(self.sampler)

    def announce_batch(self, batch: Delivered) -> None:
        steps = any(piece.is_last for piece in (batch.indices, *batch.dropped))
        self._optimizer.signal_skip_step(do_skip=not steps)
