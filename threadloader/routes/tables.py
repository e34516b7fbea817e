"""The tables that a native route reads: a known dataset's samples, labels, pixels and indices."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ..datasets.samples import Samples
from ..isolation import kinds, limits
from ..isolation.checksums import full_checksum, pieces_of
from ..isolation.copying import WorkerCopy
from ..isolation.mutations import MutationDetector
from ..isolation.paths import ObjectPath
from ..isolation.plan import CopyPlan
from .recognition import is_unmodified


def datasets_in(dataset: Any, path: ObjectPath = ("dataset",)) -> Iterator[tuple[ObjectPath, Any]]:
    """Yields the dataset, and all that lie inside it through Subset and ConcatDataset."""
    yield path, dataset
    if is_unmodified(dataset, Subset):
        yield from datasets_in(dataset.dataset, (path, ".{}", "dataset"))
    elif is_unmodified(dataset, ConcatDataset):
        for number, each in enumerate(dataset.datasets):
            yield from datasets_in(each, (path, ".datasets[{}]", number))


def _tables_of(dataset: Any) -> dict[str, Any]:
    held = vars(dataset)
    names = ["samples"] if "samples" in held else ["indices", "tensors", "data", "targets"]
    return {name: held[name] for name in names if name in held}


def snapshot(dataset: Any, deep: bool) -> tuple[Any, MutationDetector]:
    """Copies known datasets as a fork would, so that the loop's edits do not reach this epoch.

    Unless `deep`, the limits of a worker's copy apply, and the detector covers what stays shared.
    """
    plan, detector = CopyPlan({}, copy_long_lists=True), MutationDetector()
    twins: dict[int, Any] = {}
    planned = []
    for path, each in datasets_in(dataset):
        if id(each) in twins:
            continue
        twins[id(each)] = twin = copy.copy(each)
        for name, table in _tables_of(each).items():
            if type(table) is Samples:
                table = table.snapshot()
            elif type(table) is list and kinds.holds_only_constants(iter, table[:1]):
                table = table.copy()  # far quicker than a plan, for a million samples
            elif deep:
                table = copy.deepcopy(table)
            else:
                plan.add((path, ".{}", name), table)
                planned.append((twin, name))
            setattr(twin, name, table)
    clones = WorkerCopy(plan)
    for twin, name in planned:
        setattr(twin, name, clones[getattr(twin, name)])
    for twin in twins.values():
        if type(twin) is Subset:
            twin.dataset = twins[id(twin.dataset)]
        elif type(twin) is ConcatDataset:
            twin.datasets = [twins[id(each)] for each in twin.datasets]
    for path, shared in plan.bulk:
        detector.add(path, shared)
    return twins[id(dataset)], detector


def versions(dataset: Any) -> list[object]:
    """Returns a value for each table, which changes when that is edited or replaced."""
    distinct = {id(each): each for _, each in datasets_in(dataset)}.values()
    return [_version(table) for each in distinct for table in _tables_of(each).values()]


def _version(table: Any) -> object:
    table = table.snapshot() if type(table) is Samples else table
    if isinstance(table, torch.Tensor):  # in a set it compares by identity
        return {table}, table.is_inference() or table.is_shared() or table._version
    if isinstance(table, list | tuple):
        if table and isinstance(table[0], torch.Tensor):
            return list(map(_version, table))
        with suppress(TypeError):
            return hash(tuple(table))
    if isinstance(table, np.ndarray) and table.nbytes > limits.ARRAY_BYTES:
        return id(table)  # no worker has a copy of it
    if isinstance(table, list | tuple | np.ndarray) or kinds.is_frame(table):
        count, piece = pieces_of(table)
        return [full_checksum(piece(number)) for number in range(count)]
    return table if isinstance(table, range) else id(table)
