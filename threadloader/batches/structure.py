"""Walks a nested batch and rebuilds it with its own types."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any


def map_leaves(
    batch: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    """`batch` with `change` applied to each thing that is no container, or that `is_leaf`."""

    def walk(node: Any) -> Any:
        if isinstance(node, str | bytes | bytearray | int | float):
            return node
        if is_leaf(node):
            return change(node)
        if isinstance(node, tuple):
            items = [walk(item) for item in node]
            return type(node)._make(items) if hasattr(node, "_make") else _rebuilt(node, items)
        if isinstance(node, MutableMapping | MutableSequence):
            twin = copy.copy(node)
            for key in node if isinstance(node, Mapping) else range(len(node)):
                twin[key] = walk(node[key])
            return twin
        if isinstance(node, Mapping):
            return _rebuilt(node, {key: walk(value) for key, value in node.items()})
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            twin = copy.copy(node)
            for field in dataclasses.fields(node):
                if hasattr(node, field.name):
                    object.__setattr__(twin, field.name, walk(getattr(node, field.name)))
            return twin
        return change(node)

    return walk(batch)


def _rebuilt(original: Any, items: Any) -> Any:
    try:
        return type(original)(items)
    except TypeError:  # a constructor with arguments of its own
        return tuple(items) if isinstance(original, tuple) else items
