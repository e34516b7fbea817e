"""Walks a nested batch and rebuilds it with its own types."""

import copy
import dataclasses
from collections import UserString
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from typing import Any

import torch

_ATOMS = (str, int, float, bytes, bytearray, memoryview, range, UserString)


def map_leaves(
    batch: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    """Returns `batch` with `change` applied to each non-container, and to whatever `is_leaf`.

    The original is left as it is: it may be the dataset's own.
    """
    # No closure recurses here: its cycle would keep the batch until some thread collects garbage.
    if isinstance(batch, _ATOMS):
        return batch
    if isinstance(batch, torch.Tensor) or is_leaf(batch):
        return change(batch)
    if isinstance(batch, Sequence | Mapping):
        changed = {}
        for key, item in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            if (new := map_leaves(item, change, is_leaf)) is not item:
                changed[key] = new
        return _with_items(batch, changed)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            if hasattr(batch, field.name):
                item = map_leaves(getattr(batch, field.name), change, is_leaf)
                object.__setattr__(record, field.name, item)
        return record
    return change(batch)


def moves_itself(node: Any) -> bool:
    """Whether it has a `to` method. Asks the type, since a record may have such a field."""
    return callable(getattr(type(node), "to", None))


def pins_itself(node: Any) -> bool:
    return callable(getattr(type(node), "pin_memory", None))


def shallow_copy(node: Any) -> Any:
    """Like copy.copy, but also copies the dict or list in which a wrapper keeps its items."""
    twin = copy.copy(node)
    if twin is not node and not isinstance(node, dict | list):
        attributes = getattr(twin, "__dict__", {})
        for name, value in list(attributes.items()):
            if type(value) in (dict, list):
                attributes[name] = value.copy()
    return twin


def _with_items(original: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(original, MutableSequence | MutableMapping):
        with suppress(TypeError):  # a frozen subclass of dict or list
            twin = shallow_copy(original)
            for key, item in changed.items():
                twin[key] = item
            return twin
    if not changed:
        return original
    items: Any
    if isinstance(original, Mapping):
        items = {**original, **changed}
    else:
        items = [changed.get(index, item) for index, item in enumerate(original)]
    if isinstance(original, tuple):
        with suppress(TypeError):  # a tuple written in C, such as the result of torch.max
            twin = tuple.__new__(type(original), items)  # whatever its own constructor wants
            getattr(twin, "__dict__", {}).update(getattr(original, "__dict__", {}))
            return twin
    try:
        return type(original)(items)
    except TypeError:  # a constructor with arguments of its own
        return items
