"""Puts a shortcut in front of a library's function, on threads that defer."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from ...patching import Loss, When, patch, replace_code
from ..local import local
from ..replaced import is_replacement

NONE: Any = object()  # from a shortcut that has done the work, with None for a result

# In the function's own frame, since a sample makes several such calls.
_BODY = (
    "return _original(*args, **kwargs) "
    "if not _local.defers or (result := _shortcut(*args, **kwargs)) is None "
    "else None if result is _none else result"
)


def add_shortcut(function: Any, shortcut: Callable[..., Any], library: str = "") -> None:
    """Makes a function try `shortcut` first, which returns None to decline the call."""
    if not is_replacement(function, library):
        function = inspect.unwrap(function)
        original = replace_code(function, _BODY, _local=local, _shortcut=shortcut, _none=NONE)
        function._torchdynamo_inline = original  # torch.compile traces this instead


def shortcuts(
    module: str,
    by_name: Mapping[str, Callable[..., Any]],
    why: str,
    needs: Sequence[str] = (),
    when: When = When.IMAGES,
) -> None:
    """Declares a patch that only adds shortcuts, for functions of these names."""

    def apply(found: Any) -> None:
        for name, shortcut in by_name.items():
            add_shortcut(attrgetter(name)(found), shortcut, module.partition(".")[0])

    apply.__doc__ = why
    patch(module, when, [*by_name], needs=needs, loss=Loss.SPEED)(apply)
