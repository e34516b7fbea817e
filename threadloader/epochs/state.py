"""The format of `state_dict()`. A state that a release has written must load in all later ones."""

import copy
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from .position import Position
from .ranks import rank_and_world_size

VERSION = 1


def describe(loader: Any) -> dict[str, Any]:
    """What has to be the same for a position to mean the same."""
    dataset = loader.dataset
    iterable = isinstance(dataset, IterableDataset)
    return {
        "iterable": iterable,
        "dataset_length": len(dataset) if not iterable and hasattr(dataset, "__len__") else None,
        "batch_size": loader.batch_size,
        "drop_last": bool(loader.drop_last),
        "sampler": None if iterable else type(loader.sampler).__name__,
        "seed": loader.seed,
        "world_size": rank_and_world_size()[1],
        # Each worker of an iterable dataset reads a shard of its own.
        "num_workers": max(loader.num_workers, 1) if iterable else None,
    }


def save(loader: Any, epochs_begun: int, position: Position | None) -> dict[str, Any]:
    return {
        "version": VERSION,
        "loader": describe(loader),
        "epochs_begun": epochs_begun,
        "position": None if position is None else copy.deepcopy(vars(position)),
    }


def load(loader: Any, state: Any) -> tuple[int, Position | None]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(
            "this is not the state_dict() of a threadloader.DataLoader: it has no version"
        )
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r}, and this release of threadloader "
            f"reads version {VERSION}; upgrade threadloader"
        )
    try:
        misfits = [
            f"{name} was {state['loader'][name]!r} and is {now!r}"
            for name, now in describe(loader).items()
            if state["loader"][name] != now
        ]
        position = state["position"] and Position(**copy.deepcopy(state["position"]))
        epochs_begun = int(state["epochs_begun"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None
    if misfits:
        raise ValueError(f"the state does not fit this loader: {'; '.join(misfits)}")
    return epochs_begun, position
