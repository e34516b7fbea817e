"""The format of `state_dict()`. A state that a release has written must load in all later ones."""

import copy
from collections.abc import Mapping
from typing import Any

from ..settings import Settings
from .history import History
from .position import Position, rank_and_world_size

VERSION = 1


def _must_match(settings: Settings) -> dict[str, Any]:
    """The settings without which a saved position would mean something else."""
    dataset, iterable = settings.dataset, settings.iterable
    return {
        "iterable": iterable,
        "dataset_length": len(dataset) if not iterable and hasattr(dataset, "__len__") else None,
        "batch_size": settings.batch_size,
        "drop_last": bool(settings.drop_last),
        "sampler": None if iterable else type(settings.sampler).__name__,
        "seed": settings.seed,
        "world_size": rank_and_world_size()[1],
        # Each worker of an iterable dataset reads a shard of its own.
        "num_workers": max(settings.num_workers, 1) if iterable else None,
    }


def save(settings: Settings, history: History) -> dict[str, Any]:
    position = history.position
    return {
        "version": VERSION,
        "loader": _must_match(settings),
        "epochs_begun": history.epochs_begun,
        "position": None if position is None else copy.deepcopy(vars(position)),
    }


def load(settings: Settings, state: object) -> tuple[int, Position | None]:
    """Checks a state, and returns its number of epochs begun and its position."""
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
            for name, now in _must_match(settings).items()
            if state["loader"][name] != now
        ]
        position = state["position"] and Position(**copy.deepcopy(state["position"]))
        epochs_begun = int(state["epochs_begun"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None
    if misfits:
        raise ValueError(f"the state does not fit this loader: {'; '.join(misfits)}")
    return epochs_begun, position
