"""Changes to other libraries: the ways to make one, and the registry of them all."""

from .diverting import FunctionProxy, divert, replace_code, replace_everywhere, set_module_property
from .registry import Loss, PatchError, When, activate, patch

__all__ = [
    "FunctionProxy",
    "Loss",
    "PatchError",
    "When",
    "activate",
    "divert",
    "patch",
    "replace_code",
    "replace_everywhere",
    "set_module_property",
]
