"""Puts a shortcut in front of a library's function, on threads that defer."""

import inspect
from collections.abc import Callable
from typing import Any

from ...isolation.patching import replace_code
from ..local import local
from ..replaced import is_replacement

NONE: Any = object()  # from a shortcut that has done the work, with None for a result

# In the function's own frame, since a sample makes several such calls.
_BODY = (
    "return _original(*args, **kwargs) "
    "if not _local.defers or (result := _shortcut(*args, **kwargs)) is None "
    "else None if result is _none else result"
)


def add_shortcut(function: Any, shortcut: Callable[..., Any]) -> None:
    """Makes a function try `shortcut` first, which returns None to decline the call."""
    if not is_replacement(function):
        function = inspect.unwrap(function)
        original = replace_code(function, _BODY, _local=local, _shortcut=shortcut, _none=NONE)
        function._torchdynamo_inline = original  # torch.compile traces this instead
