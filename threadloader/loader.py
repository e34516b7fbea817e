"""The DataLoader: arguments in, an epoch out."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, wraps
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils import data
from torch.utils.data import DataLoader as TorchLoader

from .batches.delivery import check_device
from .engine.cores import automatic_workers
from .engine.history import EpochControl
from .engine.iterator import DeferredEpoch, ThreadIterator
from .engine.statistics import Stats
from .fetch.route import choose_route
from .order import state
from .order.outflow import CountedIterator, Outflow
from .order.sampler import adapted
from .order.sharding import install_samplers
from .patching import When, activate
from .settings import OPTION_NAMES, Options, Settings

T_co = TypeVar("T_co", covariant=True)


class _Text(str):
    """A string that shows its lines as a notebook cell's value too."""

    __repr__ = str.__str__


class DataLoader(TorchLoader[T_co]):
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
        isolation: "auto" gives each worker a forked process's view of the program, "deep" also
            freezes all bulk data at the start, and "none" gives it the dataset itself.
        shard: divides a map-style dataset among the ranks of the default process group, so that
            each sample comes exactly once an epoch.
        cache: the most memory in which this loader keeps decoded images for later epochs, in bytes
            or as text such as "8GB". It changes no batch.
    """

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
        shard: bool = False,
        cache: int | str | None = None,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        if num_workers == "auto":
            arguments["num_workers"] = automatic_workers()
        elif isinstance(num_workers, str):
            raise ValueError(f'num_workers must be an int or "auto", got {num_workers!r}')
        arguments["device"] = check_device(device)
        options = Options(**{name: arguments.pop(name) for name in OPTION_NAMES})
        super().__init__(arguments.pop("dataset"), **arguments)
        self._store_options(vars(options))
        if shard:
            install_samplers(self, arguments)
        if native:
            choose_route(Settings.of(self))  # raises now if there is no native route

    def __init_subclass__(cls, **options: Any) -> None:
        """Watches a subclass's own `__iter__`: a state cannot resume batches that it holds back."""
        super().__init_subclass__(**options)
        if (own := cls.__iter__) is DataLoader.__iter__:
            return

        @wraps(own)
        def counted(self: Any) -> Any:
            if type(self) is not cls:
                return own(self)
            history = self._epoch_control.history
            outflow, batches = Outflow(lambda: history.counters.batches), own(self)
            is_ours = isinstance(batches, ThreadIterator | DeferredEpoch)
            history.outflow = None if is_ours else outflow
            return batches if is_ours else CountedIterator(batches, outflow)

        cls.__iter__ = counted  # type: ignore[method-assign]

    @cached_property
    def _epoch_control(self) -> EpochControl:
        """Made at first use, since a subclass may skip our constructor."""
        return EpochControl()

    def _store_options(self, options: Mapping[str, Any]) -> None:
        """Keeps the options under a private name, since a subclass may use theirs for itself.

        Each name that is free also becomes an attribute: Lightning rebuilds a loader from those.
        """
        activate(When.LOADER)
        self._threadloader_options = dict(options)
        for name, value in options.items():
            if not hasattr(type(self), name):
                vars(self).setdefault(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        """`loader.seed = 3` changes the option. In a subclass it sets an ordinary attribute."""
        if name in OPTION_NAMES and type(self) is DataLoader:
            if name == "shard":  # it decides the samplers, which torch does not let change either
                raise ValueError("shard cannot be set after the DataLoader is initialized")
            self._threadloader_options = self._threadloader_options | {name: value}
        super().__setattr__(name, value)

    @classmethod
    def _copy_of(cls, template: TorchLoader[Any], options: Mapping[str, Any]) -> Self:
        """Copies any torch loader into this class. No constructor runs: a subclass's takes other
        arguments, and may have changed the sampler."""
        twin = object.__new__(cls)
        vars(twin).update(vars(template), _iterator=None)
        twin._store_options({**vars(Options()), **options})
        return twin

    def _with_arguments_of(self, template: TorchLoader[Any]) -> "DataLoader[Any]":
        """Returns a new loader with this one's options, and torch's arguments from `template`."""
        return DataLoader._copy_of(template, getattr(self, "_threadloader_options", {}))

    def _share_cache_of(self, source: "DataLoader[Any]") -> None:
        self._epoch_control.history.cache = source._epoch_control.history.cache

    def __iter__(self) -> ThreadIterator:
        history = self._epoch_control.history
        late, history.starts_late = history.starts_late, False
        if not late:
            iterator: Any = super().__iter__()
            # A state that was saved after an epoch's last batch goes on with the next epoch.
            # getattr, since a subclass's _get_iterator may wrap ours, as torch_geometric's do.
            if not getattr(iterator, "resumed_at_end", False):
                return iterator
        return DeferredEpoch(super().__iter__, self._index_sampler)  # type: ignore[return-value]

    def __len__(self) -> int:
        return super().__len__() - self._epoch_control.batches_to_skip

    @property
    def _index_sampler(self) -> Any:
        return adapted(super()._index_sampler)

    def _get_iterator(self) -> ThreadIterator:
        return ThreadIterator(self, self._epoch_control)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_epoch_control": copy.copy(self._epoch_control)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        activate(When.LOADER)  # in what may be a new process
        vars(self).update(state)

    def explain(self) -> str:
        """Says which route the next epoch takes, why, and what would make it faster.

        Once an epoch has run, it also says what the kernel did with the images.
        """
        return _Text(self._epoch_control.history.explain(Settings.of(self)))

    def stats(self) -> Stats:
        """Reports where the time has gone so far. Print it for a table and a verdict."""
        return self._epoch_control.history.stats(Settings.of(self))

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch that the latest iterator delivered."""
        return state.save(Settings.of(self), self._epoch_control.history)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Makes the next iter() go on from there, also with other ranks or another batch size.

        If it cannot give exactly the remaining samples, it raises ValueError, or with
        `strict=False` warns and starts that epoch again.
        """
        state.load(Settings.of(self), self._epoch_control.history, state_dict, strict)

    def close(self) -> None:
        """Ends the threads, and frees the buffers and the cache. A later iter() starts new ones."""
        self._epoch_control.history.close()
        self._iterator = None
