"""Accelerate rebuilds every loader as torch's own, which forks. These patches put ours back.

Each acts only on a loader of ours, after Accelerate's own code has run.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ..isolation.kinds import is_instance
from ..isolation.patching import divert, once
from ..loader import DataLoader
from .conversion import rebuilt_as
from .guest import OPTIONS


@once
def patch_accelerate() -> None:
    module = _accelerate()
    _surround(module.prepare_data_loader, _prepare)
    _surround(module.skip_first_batches, _skip_first_batches)
    _surround(module.DataLoaderShard.set_epoch, _set_epoch)
    _surround(module.DataLoaderDispatcher.set_epoch, _set_epoch)
    _surround(module.DataLoaderDispatcher._fetch_batches, _fetch_batches)


def _accelerate() -> Any:
    return sys.modules["accelerate.data_loader"]


def _surround(function: Any, patch: Callable[..., Any]) -> None:
    """Calls `patch(run, ours, arguments)` instead, if the first argument is or wraps our loader."""
    signature = inspect.signature(function)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        loader = _inner(next(iter(arguments.values())))
        run = partial(inspect.unwrap(function), *args, **kwargs)
        return patch(run, loader, arguments) if isinstance(loader, DataLoader) else run()

    divert(function, lambda: dispatch)


def _inner(loader: Any) -> Any:
    return getattr(_wrapper(loader), "base_dataloader", loader)


def _wrapper(loader: Any) -> Any:
    on_xla = is_instance(loader, "accelerate.data_loader", "MpDeviceLoaderWrapper")
    return loader.dataloader if on_xla else loader


def _put_back(rebuilt: Any, loader: DataLoader[Any]) -> Any:
    """`rebuilt`, with `loader` in the place of the one that Accelerate made."""
    wrapper = _wrapper(rebuilt)
    if not hasattr(wrapper, "base_dataloader"):
        return loader
    wrapper.base_dataloader = loader
    wrapper._update_state_dict()
    return rebuilt


def _with_options_of(source: DataLoader[Any], rebuilt: Any) -> DataLoader[Any]:
    loader = rebuilt_as(DataLoader, _inner(rebuilt))
    for name in (*OPTIONS, "in_order", "_seed_ranks"):
        setattr(loader, name, getattr(source, name))
    return loader


def _prepare(run: Callable[[], Any], source: DataLoader[Any], arguments: dict[str, Any]) -> Any:
    sampler = _accelerate().get_sampler(source)
    had_no_generator = getattr(sampler, "generator", True) is None
    prepared = run()
    loader = _with_options_of(source, prepared)
    loader._history = copy.copy(source._history)
    loader._seed_ranks = _seed_ranks(source, loader, arguments.get("torch_device_mesh"))
    if loader.seed is not None and had_no_generator:
        # Accelerate gives it one that is seeded from the program's stream, and so not from seed=.
        sampler.generator = None
    seedable = _accelerate().get_sampler(loader)
    if isinstance(seedable, _accelerate().SeedableRandomSampler) and seedable.generator is None:
        # It would make one during its first epoch, and a later state would not fit a new loader.
        seedable.generator = torch.Generator(torch.get_default_device())
    return _put_back(prepared, loader)


def _seed_ranks(source: Any, loader: Any, device_mesh: Any) -> tuple[int, int] | None:
    """Accelerate has all ranks go through one sequence, of which each keeps its share."""
    for sampler in (loader.sampler, loader.batch_sampler):
        if isinstance(sampler, _accelerate().BatchSamplerShard):
            return 0, sampler.process_index
    reads_whole_stream = isinstance(loader.dataset, _accelerate().IterableDatasetShard)
    is_tensor_parallel = device_mesh is not None and loader.dataset is source.dataset
    return (0, 0) if reads_whole_stream or is_tensor_parallel else None


class _Remainder(DataLoader[Any]):
    """An epoch less its first batches, in which the others keep their places and so their draws."""

    def __len__(self) -> int:
        return super().__len__() - self._batches_to_skip


def _skip_first_batches(
    run: Callable[[], Any], source: DataLoader[Any], arguments: dict[str, Any]
) -> Any:
    rebuilt = run()
    if source.seed is None or isinstance(source.dataset, IterableDataset):
        loader = _with_options_of(source, rebuilt)
    else:
        loader = rebuilt_as(_Remainder, source)
        loader._batches_to_skip = source._batches_to_skip + arguments.get("num_batches", 0)
    loader._history = source._history  # this is one of the source's epochs
    return _put_back(rebuilt, loader)


def _set_epoch(run: Callable[[], Any], loader: DataLoader[Any], arguments: dict[str, Any]) -> Any:
    # The wrapper also calls it itself, with a count that a `break` leaves standing.
    if arguments["epoch"] != arguments["self"].iteration:
        loader._history.epochs_begun = arguments["epoch"]
    return run()


def _fetch_batches(
    run: Callable[[], Any], loader: DataLoader[Any], arguments: dict[str, Any]
) -> Any:
    """The dispatcher reads one batch ahead for each rank, and notes the state before the last."""
    state = loader.state_dict()
    fetched = run()
    arguments["self"].dl_state_dict = state
    return fetched
