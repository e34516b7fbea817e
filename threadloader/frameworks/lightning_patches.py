"""Keeps the epoch count of a loader with `seed=` in step with Lightning's.

Lightning loads a loader's state only inside an epoch. Without this, a run that resumes between
epochs, and a loader that is reloaded, would repeat the first epoch's draws.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from ..settings import Settings
from .base import ControlledLoader


def patch_lightning() -> None:
    """Patches each Lightning package that has been imported, once."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        loop: Any = getattr(sys.modules.get(f"{package}.loops.fit_loop"), "_FitLoop", None)
        load = getattr(loop, "_load_combined_loader_states", None)
        if load is not None and not hasattr(load, "__wrapped__"):
            loop._load_combined_loader_states = _also_between_epochs(load)


def _also_between_epochs(load: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(load)
    def load_states(loop: Any) -> None:
        states = loop._combined_loader_states_to_load
        load(loop)
        if loop.restarting or loop._combined_loader is None:
            return
        epoch, loaders = loop.epoch_progress.current.processed, loop._combined_loader.flattened
        stateful = [each for each in loaders if hasattr(each, "load_state_dict")]
        saved = dict(zip(map(id, stateful), states, strict=False))
        for loader in loaders:
            if isinstance(loader, ControlledLoader) and Settings.of(loader).seeded:
                begun = saved.get(id(loader), {}).get("epochs_begun", 0)
                loader._epoch_control.set_next_epoch(max(epoch, begun), forward_only=True)
                # Its next iter() comes before it sets the sampler's epoch, and may come twice.
                loader._epoch_control.starts_late = epoch > 0

    return load_states
