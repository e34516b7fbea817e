"""Accelerate rebuilds every loader as torch's own, which forks. These patches put ours back.

Each acts only on a loader of ours, and leaves the work to Accelerate's own code.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..epochs.control import EpochControl, SeedRanks
from ..isolation.kinds import is_instance
from ..isolation.patching import divert, once
from ..settings import Settings
from .base import ControlledLoader

_MODULE = "accelerate.data_loader"

Loader = ControlledLoader[Any]
Original = Callable[[], Any]  # calls Accelerate's own function with the arguments it was given
Arguments = dict[str, Any]  # the same arguments, by name


class AccelerateHook:
    """Covers a loader that was built before Accelerate was imported."""

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` reads this just before it rebuilds a loader, and calls no hook."""
        patch_accelerate()
        return False


def patch_accelerate() -> None:
    """Applies the patches, if Accelerate has been imported."""
    if _MODULE in sys.modules:
        _apply_patches()


@once
def _apply_patches() -> None:
    module = sys.modules[_MODULE]
    _wrap(module.prepare_data_loader, _prepare)
    _wrap(module.skip_first_batches, _skip_first_batches)
    _wrap(module.DataLoaderShard.set_epoch, _set_epoch)
    _wrap(module.DataLoaderDispatcher.set_epoch, _set_epoch)
    _wrap(module.DataLoaderDispatcher._fetch_batches, _fetch_batches)


def _wrap(function: Any, patch: Callable[[Original, Loader, Arguments], Any]) -> None:
    """Makes `function` call `patch` if its first argument is, or holds, a loader of ours."""
    signature = inspect.signature(function)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        loader = _loader_in(next(iter(arguments.values())))
        run = partial(inspect.unwrap(function), *args, **kwargs)
        return patch(run, loader, arguments) if isinstance(loader, ControlledLoader) else run()

    divert(function, lambda: dispatch)


def _loader_in(prepared: Any) -> Any:
    return getattr(_adapter_in(prepared), "base_dataloader", prepared)


def _adapter_in(prepared: Any) -> Any:
    on_xla = is_instance(prepared, _MODULE, "MpDeviceLoaderWrapper")
    return prepared.dataloader if on_xla else prepared


def _put_back(prepared: Any, loader: Loader) -> Any:
    """Returns `prepared` with `loader` in the place of the one that Accelerate made."""
    adapter = _adapter_in(prepared)
    if not hasattr(adapter, "base_dataloader"):
        return loader
    adapter.base_dataloader = loader
    adapter._update_state_dict()
    return prepared


def _prepare(run: Original, source: Loader, arguments: Arguments) -> Any:
    module = sys.modules[_MODULE]
    sampler = module.get_sampler(source)
    had_no_generator = getattr(sampler, "generator", True) is None
    prepared = run()
    loader = source._with_arguments_of(_loader_in(prepared))
    loader.in_order = source.in_order
    ranks = _seed_ranks(source, loader, arguments.get("torch_device_mesh"))
    loader._epoch_control = EpochControl(copy.copy(source._epoch_control.history), ranks)
    if Settings.of(loader).seeded and had_no_generator:
        # Accelerate gives it one that is seeded from the program's stream, and so not from seed=.
        sampler.generator = None
    seedable = module.get_sampler(loader)
    if isinstance(seedable, module.SeedableRandomSampler) and seedable.generator is None:
        # It would make one during its first epoch, and a later state would not fit a new loader.
        seedable.generator = torch.Generator(torch.get_default_device())
    return _put_back(prepared, loader)


def _seed_ranks(source: Loader, loader: Loader, device_mesh: object) -> SeedRanks | None:
    """Accelerate has all ranks go through one sequence, of which each keeps its share."""
    for sampler in (loader.sampler, loader.batch_sampler):
        if isinstance(sampler, sys.modules[_MODULE].BatchSamplerShard):
            return SeedRanks(order=0, samples=sampler.process_index)
    reads_whole_stream = isinstance(loader.dataset, sys.modules[_MODULE].IterableDatasetShard)
    is_tensor_parallel = device_mesh is not None and loader.dataset is source.dataset
    return SeedRanks(order=0, samples=0) if reads_whole_stream or is_tensor_parallel else None


def _skip_first_batches(run: Original, source: Loader, arguments: Arguments) -> Any:
    prepared, settings, control = run(), Settings.of(source), source._epoch_control
    if settings.seeded and not settings.iterable:
        # Accelerate's sampler would renumber the remaining batches, and so change their draws.
        template, skip = source, control.batches_to_skip + arguments.get("num_batches", 0)
    else:
        template, skip = _loader_in(prepared), 0
    loader = source._with_arguments_of(template)
    loader.in_order = source.in_order
    loader._epoch_control = replace(control, batches_to_skip=skip)  # with the source's history
    return _put_back(prepared, loader)


def _set_epoch(run: Original, loader: Loader, arguments: Arguments) -> Any:
    # The adapter also calls it itself, with a count that a `break` leaves standing.
    if arguments["epoch"] != arguments["self"].iteration:
        loader._epoch_control.set_next_epoch(arguments["epoch"])
    return run()


def _fetch_batches(run: Original, loader: Loader, arguments: Arguments) -> Any:
    """The dispatcher reads one batch ahead for each rank, which the state must not count."""
    state = loader.state_dict()
    fetched = run()
    arguments["self"].dl_state_dict = state
    return fetched
