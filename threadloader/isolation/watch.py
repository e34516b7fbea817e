"""Notices, from spot checks, when data that all workers share changes during an epoch."""

import types
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from . import kinds
from .survey import Survey, spell

_MOST_WATCHED = 64
_SAMPLED_VALUES = 509  # prime, so that the samples do not line up with one column
_SAMPLED_ITEMS = 31
_NODES_PER_ITEM = 48
_ALL = slice(None)


class Watch:
    def __init__(self, survey: Survey) -> None:
        self._watched = survey.bulk[:_MOST_WATCHED]
        self._classes = [
            kind
            for kind in survey.classes
            if issubclass(kind, Dataset) and kinds.package_of(kind) != "torch"
        ]
        self._prints: list[Any] = []
        self._class_handles: set[str] = set()

    def start(self) -> None:
        self._prints = [_spot_check(value) for _, value in self._watched]
        self._class_handles = set(self._handles_on_classes())

    def check(self) -> None:
        for (path, value), before in zip(self._watched, self._prints, strict=True):
            if _spot_check(value) != before:
                warnings.warn(
                    f"{spell(path)} changed during the epoch. It is not copied, so all workers and "
                    "the training loop share it and see each other's edits. Copy a sample before "
                    "editing it in place (.copy() or .clone()), make big scratch arrays on first "
                    'use, or pass isolation="deep". A cache that is only ever filled is harmless.',
                    stacklevel=2,
                )
                break  # its neighbours have often changed with it
        for name in set(self._handles_on_classes()) - self._class_handles:
            warnings.warn(
                f"{name} was opened on the class, so all workers share it and can get wrong data. "
                "Assign it to self instead.",
                stacklevel=2,
            )

    def _handles_on_classes(self) -> Iterator[str]:
        for kind in self._classes:
            for name, value in list(vars(kind).items()):
                if type(value) is not types.FunctionType and kinds.describe_handle(value):
                    yield f"{kind.__name__}.{name}"


def _spot_check(value: Any) -> Any:
    try:
        mark, items = _look_at(value, _SAMPLED_VALUES)
        return mark, [list(islice(_marks_within(item), _NODES_PER_ITEM)) for item in items]
    except RuntimeError:  # a dict in it is changing size right now
        return None


def _marks_within(item: Any) -> Iterator[Any]:
    queue = [item]
    for value in queue:
        mark, items = _look_at(value, _SAMPLED_ITEMS)
        queue += items
        yield mark


def _look_at(value: Any, most_values: int) -> tuple[Any, list[Any]]:
    """What `value` itself shows, and some of the things in it."""
    kind = type(value)
    if kind in (int, float, str, bool):
        return hash(value), []  # unlike a NaN itself, its hash stays equal
    if issubclass(kind, torch.Tensor):
        version = 0 if value.is_inference() else value._version
        with suppress(TypeError, RuntimeError):  # one that numpy cannot show
            return (version, _look_at(value.detach().numpy(), most_values)[0]), []
        return version, []
    if kinds.is_frame(value):
        rows = value.iloc[:: max(len(value) // _SAMPLED_ITEMS, 1)]
        columns = rows.iloc[:, :_SAMPLED_ITEMS].items() if value.ndim == 2 else [(None, rows)]
        # Any other kind of column makes new objects whenever it is read.
        return value.shape, [c.to_numpy() for _, c in columns if isinstance(c.dtype, np.dtype)]
    if issubclass(kind, np.ndarray):
        count = _SAMPLED_ITEMS if value.dtype.hasobject else most_values
        places = np.arange(count) * (value.size - 1) // (count - 1) if value.size > count else _ALL
        sample = np.asarray(value).flat[places]
        return (None, list(sample)) if value.dtype == object else (sample.tobytes(), [])
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        length = base.__len__(value)
        step = max(length // _SAMPLED_ITEMS, 1)
        return length, list(base.__getitem__(value, slice(None, None, step)))
    if issubclass(kind, dict):
        return dict.__len__(value), list(islice(dict.values(value), _SAMPLED_ITEMS))
    if kind not in kinds.ATOMS and kinds.copyable_base(kind):
        held = [each for _, each in islice(kinds.attributes_of(value), _SAMPLED_ITEMS)]
        return (id(value), len(held)), held
    return id(value), []
