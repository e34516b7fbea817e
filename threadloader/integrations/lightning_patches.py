"""Lightning loads a loader's state only inside an epoch. `seed=` needs it between epochs too, or a
resumed run, and a loader that is reloaded, would go through the first epoch's draws again."""

import sys
from functools import wraps
from typing import Any


def patch_lightning(ours: Any) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        module = sys.modules.get(f"{package}.loops.fit_loop")
        load = getattr(getattr(module, "_FitLoop", None), "_load_combined_loader_states", None)
        if load is not None and not hasattr(load, "__wrapped__"):
            _patch(module, load, ours)


def _patch(module: Any, load: Any, ours: Any) -> None:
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
            if not isinstance(loader, ours) or loader.seed is None:
                continue
            begun = saved.get(id(loader), {}).get("epochs_begun", 0)
            loader._history.epochs_begun = max(loader._history.epochs_begun, begun, epoch)
            # Its next iter() comes before it sets the sampler's epoch, and it may call it twice.
            loader._next_epoch_begins_late = epoch > 0

    module._FitLoop._load_combined_loader_states = load_states
