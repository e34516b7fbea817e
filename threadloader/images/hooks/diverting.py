"""Puts a shortcut in front of a library's function, on threads that defer."""

import inspect
from collections.abc import Callable
from typing import Any

from ...isolation.patching import divert
from ..local import local
from ..replaced import is_replacement

NONE: Any = object()  # from a shortcut that has done the work, with None for a result


def add_shortcut(function: Any, shortcut: Callable[..., Any]) -> None:
    """Makes a function try `shortcut` first, which returns None to decline the call."""
    if is_replacement(function):
        return
    function = inspect.unwrap(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = shortcut(*args, **kwargs)
        if result is None:
            return original(*args, **kwargs)
        return None if result is NONE else result

    divert(function, lambda: call if local.defers else None)
    original = function.__wrapped__
    function._torchdynamo_inline = original  # torch.compile traces this instead
