"""The DataLoader: arguments in, an epoch out."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data

from .batches.delivery import check_device
from .engine.cores import automatic_workers
from .engine.statistics import Stats
from .epochs import state
from .epochs.deferred import DeferredEpoch
from .epochs.history import History
from .epochs.iterator import ThreadIterator
from .integrations.lightning_patches import patch_lightning
from .isolation.scope import ISOLATIONS
from .routes.choice import choose

T_co = TypeVar("T_co", covariant=True)

_MEMORY_FORMATS = (None, torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader, with threads in place of worker processes.

    It takes all of torch's arguments with their meaning; `multiprocessing_context` is checked and
    has no effect. `num_workers` may also be "auto", for this rank's share of the cores.

    Args:
        device: where batches arrive, such as "cuda" or "mps".
        memory_format: `torch.channels_last`, for the 4-D tensors of a batch.
        native: None uses the native routes where they apply, True raises where they do not, and
            False always runs the dataset's own code.
        seed: makes the order and every random draw depend only on this, the epoch, the rank and
            the sample's position, whatever `num_workers` is.
        on_error: "skip" leaves a failing sample out of its batch and logs it.
        isolation: "auto" gives each worker a copy of the dataset that shares its bulk data, "deep"
            a `copy.deepcopy`, and "none" the dataset itself, with nothing patched.
    """

    # For a loader that Accelerate has rebuilt: the ranks that seed the order and the samples'
    # draws in place of this process's own, and the batches that each epoch leaves out.
    _seed_ranks: tuple[int, int] | None = None
    _batches_to_skip = 0
    _next_epoch_begins_late = False  # Lightning is about to call iter() too early

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: str | int | torch.device | None = None,
        memory_format: torch.memory_format | None = None,
        native: bool | None = None,
        seed: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        isolation: Literal["auto", "deep", "none"] = "auto",
    ) -> None:
        if isinstance(num_workers, str):
            _require_one_of("num_workers", num_workers, ("auto",), "an int or ")
        _require_one_of("memory_format", memory_format, _MEMORY_FORMATS)
        _require_one_of("native", native, (None, True, False))
        _require_one_of("on_error", on_error, ("raise", "skip"))
        _require_one_of("isolation", isolation, ISOLATIONS)
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
            raise TypeError(f"seed must be an int or None, got {seed!r}")
        if seed is not None and isolation == "none":
            raise ValueError(
                'seed needs random streams of its own, which isolation="none" rules out'
            )
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            automatic_workers() if num_workers == "auto" else num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Named like the arguments: Lightning rebuilds a loader from such attributes.
        self.device = check_device(device)
        self.memory_format = memory_format
        self.native = None if native is None else bool(native)
        self.seed = None if seed is None else int(seed)
        self.on_error = on_error
        self.isolation = isolation
        self._history = History()
        if native:
            choose(self)
        if isolation != "none":
            stay_on_threads_in_accelerate()
        if seed is not None:
            patch_lightning(DataLoader)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` asks this just before it rebuilds the loader."""
        stay_on_threads_in_accelerate()
        return False

    def __iter__(self) -> ThreadIterator:
        # getattr, since a subclass's _get_iterator may wrap ours, as torch_geometric's do.
        if not getattr(self._iterator, "is_reusable", True):
            self._iterator = None
        if self._next_epoch_begins_late:
            self._next_epoch_begins_late = False
        else:
            iterator: Any = super().__iter__()
            # A state that was saved after an epoch's last batch goes on with the next epoch.
            if not getattr(iterator, "resumed_at_end", False):
                return iterator
        return DeferredEpoch(super().__iter__, self._index_sampler)  # type: ignore[return-value]

    def _get_iterator(self) -> ThreadIterator:
        self.check_worker_number_rationality()
        iterator = ThreadIterator(self, self._history)
        self._history.iterators.add(iterator)
        return iterator

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_history": copy.copy(self._history)}

    def explain(self) -> str:
        """Which route the next epoch takes, why, and what would make it faster."""
        return str(choose(self))

    def stats(self) -> Stats:
        """Where the time has gone so far. Print it for a table and a verdict."""
        history, workers = self._history, self.num_workers
        return history.tally.summarise(workers, history.chosen_pace(workers), automatic_workers())

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the latest iterator delivered."""
        return state.save(self, self._history.epochs_begun, self._history.position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iter() go on from there. Raises ValueError if the state does not fit."""
        self._history.restore(*state.load(self, state_dict))

    def close(self) -> None:
        """Ends the threads and frees the buffers. A later iter() starts new ones."""
        self._history.close()
        self._iterator = None


def stay_on_threads_in_accelerate() -> None:
    if "accelerate.data_loader" in sys.modules:
        from .integrations.accelerate_patches import patch_accelerate  # which imports this module

        patch_accelerate()


def _require_one_of(name: str, value: Any, choices: tuple[Any, ...], also: str = "") -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {also}one of {choices}, got {value!r}")
