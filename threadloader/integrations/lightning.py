"""Keeps a loader's position and Lightning's counts of epochs and batches in step.

Lightning loads a loader's state only inside an epoch. Without this, a run that resumes between
epochs, and a loader that is reloaded, would repeat the first epoch's draws. It also ends an epoch
by its own count of batches, which another batch size or other ranks make wrong.
"""

import math
import sys
import warnings
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

from torch.utils._pytree import tree_leaves

from ..epochs.state import automatic_resume
from ..isolation.patching import divert
from ..settings import Settings
from .base import ControlledLoader
from .names import has_names

_ATTRIBUTES = (
    "_combined_loader",
    "_combined_loader_states_to_load",
    "epoch_progress",
    "epoch_loop",
)
_NAMES = (
    "_FitLoop._load_combined_loader_states",
    "_FitLoop.restarting",
    *(f"_FitLoop.__init__:{name}" for name in _ATTRIBUTES),
    "_TrainingEpochLoop.__init__:batch_progress",
    "CombinedLoader.flattened",
    "CombinedLoader.limits",
)


def patch_lightning() -> None:
    """Patches each Lightning package that has been imported, once."""
    for name in ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"):
        if module := sys.modules.get(name):
            _patch(module)


@cache
def _patch(module: ModuleType) -> None:
    if has_names(module, _NAMES, "a resumed fit may repeat an epoch's draws, or refuse its state"):
        loop = module._FitLoop
        loop._load_combined_loader_states = _patched(loop._load_combined_loader_states)


def _patched(load: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(load)
    def load_states(loop: Any) -> None:
        if loop._combined_loader is None:
            return load(loop)
        states, loaders = loop._combined_loader_states_to_load, loop._combined_loader.flattened
        stateful = [each for each in loaders if hasattr(each, "load_state_dict")]
        all_ours = stateful and all(isinstance(each, ControlledLoader) for each in stateful)
        if all_ours and loop.restarting and len(states) not in (0, len(stateful)):
            warnings.warn(
                "The checkpoint has another number of loaders; ignoring their states.", stacklevel=1
            )
            states = loop._combined_loader_states_to_load = []
        with automatic_resume():
            load(loop)
        if not loop.restarting:
            _count_epochs(loop, dict(zip(map(id, stateful), states, strict=False)))
        elif states and all_ours and len(loaders) == 1:
            _count_batches(loop, loaders[0])

    return load_states


def _count_epochs(loop: Any, states: dict[int, Any]) -> None:
    epoch = loop.epoch_progress.current.processed
    for loader in loop._combined_loader.flattened:
        if isinstance(loader, ControlledLoader):
            settings, control = Settings.of(loader), loader._epoch_control
            if settings.seeded or settings.shard:
                begun = states.get(id(loader), {}).get("epochs_begun", 0)
                control.set_next_epoch(max(epoch, begun), forward_only=True)
                # Its next iter() comes before it sets the sampler's epoch, and may come twice.
                control.starts_late = epoch > 0


def _count_batches(loop: Any, loader: ControlledLoader[Any]) -> None:
    """Sets Lightning's count within the epoch to the loader's, if that has changed."""
    progress, control = loop.epoch_loop.batch_progress, loader._epoch_control
    saved, (limit,) = control.history.saved, loop._combined_loader.limits
    count = limit if progress.is_last_batch else min(saved.delivered if saved else 0, limit - 1)
    if control.refitted and progress.current.ready and math.isfinite(count):
        shift = count - progress.current.ready
        for name, value in list(vars(progress.current).items()):
            setattr(progress.current, name, value + shift)


def keep_cache_under_lightning() -> None:
    """Patches each Lightning package that has been imported, once."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if module := sys.modules.get(f"{package}.trainer.connectors.data_connector"):
            _patch_rebuilding(module)


@cache
def _patch_rebuilding(module: ModuleType) -> None:
    if not has_names(
        module, ["_process_dataloader"], "a rebuilt loader starts with an empty cache"
    ):
        return

    def process(trainer: Any, function: Any, stage: Any, dataloader: Any) -> Any:
        result = original(trainer, function, stage, dataloader)
        if _bound_of(dataloader) and _bound_of(result):
            if not dataloader._epoch_control.history.cache.used:
                dataloader._share_cache_of(_predecessor(trainer, stage, dataloader))
            result._share_cache_of(dataloader)
        return result

    divert(module._process_dataloader, lambda: process)
    original = module._process_dataloader.__wrapped__


def _bound_of(loader: Any) -> int | None:
    return Settings.of(loader).cache if isinstance(loader, ControlledLoader) else None


def _predecessor(trainer: Any, stage: Any, loader: Any) -> Any:
    """The loader that this one is about to replace, or else itself."""
    prefix = stage.dataloader_prefix
    name = "train_dataloader" if prefix == "train" else f"{prefix}_dataloaders"
    earlier = tree_leaves(getattr(trainer, name, None))
    for each in earlier:
        if _bound_of(each) == _bound_of(loader) and (
            len(earlier) == 1 or each.dataset is loader.dataset
        ):
            return each
    return loader
