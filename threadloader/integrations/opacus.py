"""Opacus rebuilds a loader as torch's own, which forks. These patches put ours back."""

import inspect
import pkgutil
import sys
import warnings
from typing import Any

from torch.utils.data import DataLoader as TorchLoader

from ..isolation.patching import divert, once
from .base import ControlledLoader
from .subclasses import threaded_subclass

# Each takes `data_loader`, and returns a new one.
_REBUILDERS = (
    "opacus.data_loader:DPDataLoader.from_data_loader",
    "opacus.data_loader:switch_generator",
    "opacus.utils.batch_memory_manager:wrap_data_loader",
)
_REMEDY = "or pass the loader that Opacus returns to threadloader.convert()"

_patched: set[str] = set()  # the names of the functions


class OpacusHook:
    """Warns when Opacus rebuilds a loader in a way that no patch covers.

    Every such rebuilding reads `multiprocessing_context`, which is how it is noticed.
    """

    @property
    def multiprocessing_context(self) -> Any:
        caller = sys._getframe(1)
        by_opacus = str(caller.f_globals.get("__name__")).startswith("opacus.")
        if by_opacus and caller.f_code.co_name not in _patched:
            warnings.warn(
                "Opacus is rebuilding this loader as torch's, with worker processes and without "
                f"threadloader's options. Import opacus before you build the loader, {_REMEDY}.",
                stacklevel=2,
            )
        return TorchLoader.multiprocessing_context.fget(self)  # type: ignore[attr-defined]

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        TorchLoader.multiprocessing_context.fset(self, context)  # type: ignore[attr-defined]


def patch_opacus() -> None:
    """Applies the patches, if Opacus has been imported."""
    if "opacus" in sys.modules:
        _apply_patches()


@once
def _apply_patches() -> None:
    for name in _REBUILDERS:
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):  # in another version; the hook then warns
            continue
        _wrap(getattr(found, "__func__", found))
        _patched.add(found.__name__)


def _wrap(function: Any) -> None:
    signature = inspect.signature(function)

    def rebuild(*args: Any, **kwargs: Any) -> Any:
        rebuilt = inspect.unwrap(function)(*args, **kwargs)
        source = signature.bind(*args, **kwargs).arguments.get("data_loader")
        if not isinstance(source, ControlledLoader):
            return rebuilt
        plain = source._with_arguments_of(rebuilt)
        if type(rebuilt) in (TorchLoader, type(plain)):  # ours may stand under torch's name
            return plain
        kinds: Any = type(rebuilt), type(plain)
        loader = object.__new__(threaded_subclass(*kinds))
        vars(loader).update(vars(plain))
        return loader

    divert(function, lambda: rebuild)
