"""Hands a cache on to the loader that Lightning rebuilds, or asks its module for again."""

import sys
from functools import cache
from types import ModuleType
from typing import Any

from torch.utils._pytree import tree_leaves

from ..isolation.patching import divert
from ..settings import Settings
from .base import ControlledLoader
from .names import has_names


def keep_cache_under_lightning() -> None:
    """Patches each Lightning package that has been imported, once."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if module := sys.modules.get(f"{package}.trainer.connectors.data_connector"):
            _patch(module)


@cache
def _patch(module: ModuleType) -> None:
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
