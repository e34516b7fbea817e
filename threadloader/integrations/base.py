"""The interface between the loader and the patches for Lightning and Accelerate."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar

from torch.utils.data import DataLoader as TorchLoader

from ..epochs.control import EpochControl
from ..settings import Options, Settings
from .takeover import Takeover

T_co = TypeVar("T_co", covariant=True)


class ControlledLoader(TorchLoader[T_co]):
    """The base of threadloader's DataLoader, with all that a patch may use beyond torch's."""

    @cached_property
    def _epoch_control(self) -> EpochControl:
        """The loader's EpochControl. Made at first use, as a subclass may skip our constructor."""
        return EpochControl()

    def _with_arguments_of(self, template: TorchLoader[Any]) -> "ControlledLoader[Any]":
        """Returns a new loader with this one's options, and torch's arguments from `template`."""
        raise NotImplementedError

    def _share_cache_of(self, source: "ControlledLoader[Any]") -> None:
        self._epoch_control.history.cache = source._epoch_control.history.cache

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        raise NotImplementedError

    def __len__(self) -> int:
        return super().__len__() - self._epoch_control.batches_to_skip


def options_and_control(loader: Any) -> tuple[Options, EpochControl] | tuple[None, None]:
    """Returns those of a loader of ours, or of one that install() has given options."""
    if issubclass(type(loader), ControlledLoader):
        return Settings.of(loader), loader._epoch_control
    takeover = Takeover.of(loader)
    return (Options(**takeover.options), takeover.control) if takeover else (None, None)
