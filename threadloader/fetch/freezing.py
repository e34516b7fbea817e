"""Copies known datasets once, for all the workers of a route that runs no code of the user's."""

import copy
import math
from multiprocessing.managers import BaseProxy
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ..datasets.samples import Samples
from ..isolation import kinds, sharing
from ..isolation.copying import Copier
from ..isolation.snapshot import Snapshot
from .catalog import datasets_in

_MOST_FROZEN_BYTES = 16 << 20  # copying more would take much of an epoch on such data


def _tables_of(dataset: Any) -> dict[str, Any]:
    held = vars(dataset)
    names = ["samples"] if "samples" in held else ["indices", "tensors", "data", "targets"]
    return {name: held[name] for name in names if name in held}


def takes_live_edits(dataset: Any) -> bool:
    """Whether the loop can steer running workers, through memory or objects that they share."""
    inner = [each for _, each in datasets_in(dataset)]
    tables = [table for each in inner for table in _tables_of(each).values()]
    steps = Snapshot({"transforms": [vars(each).get("transform") for each in inner]})
    return any(id(each) in sharing.objects for each in (*inner, *tables)) or any(
        steps.reaches_shared
        or isinstance(value, BaseProxy)
        or (isinstance(value, torch.Tensor | np.ndarray) and steps.states.get(key) is None)
        for key, value in steps.seen.items()
    )


def freeze(dataset: Any, deep: bool) -> tuple[Any, Snapshot]:
    """Copies known datasets, so that the loop's edits do not reach the workers.

    The snapshot watches the arrays that are too large for that.
    """
    twins: dict[int, Any] = {}
    others = {}
    for path, each in datasets_in(dataset):
        if id(each) in twins:
            continue
        twins[id(each)] = twin = copy.copy(each)
        for name, table in _tables_of(each).items():
            if type(table) is Samples:
                setattr(twin, name, table.snapshot())
            elif type(table) is list and kinds.is_flat(table[:1]):
                setattr(twin, name, table.copy())  # without a look at a million samples
            else:
                others[f"{path}.{name}"] = twin, name
    roots = {path: getattr(*place) for path, place in others.items()}
    snapshot = Snapshot(roots, 1, frozen_bytes=math.inf if deep else _MOST_FROZEN_BYTES)
    copier = Copier(snapshot.state_of)
    for path, place in others.items():
        setattr(*place, copier[roots[path]])
    for twin in twins.values():
        if type(twin) is Subset:
            twin.dataset = twins[id(twin.dataset)]
        elif type(twin) is ConcatDataset:
            twin.datasets = [twins[id(each)] for each in twin.datasets]
    return twins[id(dataset)], snapshot
