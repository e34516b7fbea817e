"""Copies a batch that leaves a worker, as pickling does one that leaves a process."""

import io
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from . import kinds
from .capture import state_of
from .copying import Copier
from .current import current
from .lazy import is_lazy
from .loans import is_lent
from .states import Budget, Long, Rebuilt, State

_RESOURCES = {"_thread", "concurrent", "mmap", "queue", "_queue", "sqlite3", "threading"}


@kinds.per_class
def _is_left_as_it_is(kind: type) -> bool:
    """Code and resources. A second object with a finaliser would close them too early."""
    if issubclass(kind, io.BytesIO | io.StringIO):
        return False
    is_resource = any(kinds.package_of(each) in _RESOURCES for each in kind.__mro__)
    return is_resource or hasattr(kind, "__del__") or kind in (types.FunctionType, kinds.CACHE)


def detached(batch: Any, copy_tensor: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    budget = Budget(1, 0)

    def state_for(value: Any) -> State | None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return Rebuilt(value, partial(copy_tensor, value.clone() if is_lent(value) else value))
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            return Rebuilt(value, partial(value.copy, "K"))
        if is_lazy(value):
            return Rebuilt(value, lambda plain: plain, value.plain())
        if kind is types.FunctionType and current.program:
            return Rebuilt(value, partial(current.program.original_of, value))
        if _is_left_as_it_is(kind):
            return None
        if kinds.is_instance(value, "PIL.Image", "Image"):
            value.load()
        state = state_of(value, budget)
        if isinstance(state, Long):
            state.is_eager = True
        return state

    return Copier(state_for)[batch]
