"""Opacus rebuilds a loader as torch's own, which forks. These patches put ours back.

They also keep the optimiser's steps with the batches under its BatchMemoryManager.
"""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader as TorchLoader

from ..isolation.kinds import is_instance
from ..loader import DataLoader
from ..order.order import Delivered
from ..patching import Loss, When, divert, patch
from .conversion import threaded_subclass

_MANAGER = "opacus.utils.batch_memory_manager"
_FORKS = "Opacus returns a loader that forks and has none of our options"


@patch(
    "opacus.data_loader",
    When.LOADER,
    ["DPDataLoader.from_data_loader", "switch_generator"],
    loss=Loss.FEATURE,
    without=_FORKS,
)
def _keep_our_loader(module: Any) -> None:
    """They rebuild any loader as torch's."""
    _wrap(module.DPDataLoader.from_data_loader.__func__)
    _wrap(module.switch_generator)


@patch(_MANAGER, When.LOADER, ["wrap_data_loader"], loss=Loss.FEATURE, without=_FORKS)
def _keep_our_loader_when_splitting(module: Any) -> None:
    """It rebuilds any loader as torch's."""
    _wrap(module.wrap_data_loader)


@patch(
    _MANAGER,
    When.LOADER | When.INSTALL,
    ["BatchSplittingSampler"],
    needs=["BatchSplittingSampler.__iter__:signal_skip_step"],
    without="the optimiser could step at the wrong batches",
    matters_to=lambda settings: _is_splitting(settings.index_sampler),
)
def _signal_on_delivery(module: Any) -> None:
    """Under our iterator it tells the optimiser to step when a batch arrives, and not when it is
    drawn. Signals that a broken-off loop has left are dropped."""
    module.BatchSplittingSampler._adapt_for_threadloader = lambda self: _SignallingSampler(self)


def _wrap(function: Any) -> None:
    signature = inspect.signature(function)

    def rebuild(*args: Any, **kwargs: Any) -> Any:
        rebuilt = inspect.unwrap(function)(*args, **kwargs)
        source = signature.bind(*args, **kwargs).arguments.get("data_loader")
        if not isinstance(source, DataLoader):
            return rebuilt
        plain = source._with_arguments_of(rebuilt)
        if _is_splitting(rebuilt.batch_sampler):  # made anew for each epoch, so the source counts
            plain._epoch_control = source._epoch_control
        if type(rebuilt) in (TorchLoader, type(plain)):  # ours may stand under torch's name
            return plain
        kind: Any = type(rebuilt)
        loader = object.__new__(threaded_subclass(kind))
        vars(loader).update(vars(plain))
        return loader

    divert(function, lambda: rebuild)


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
