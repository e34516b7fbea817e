"""Brings finished batches into the form and onto the device that the user asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from .host import HostMemory
from .staging import ImageBuffer, Staging
from .structure import map_leaves


def check_device(device: Any) -> torch.device | None:
    """`device` as a torch.device, or an error if this machine does not have it."""
    if device is None:
        return None
    try:
        found = torch.device(device)
        torch.empty(0, device=found)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise RuntimeError(f"device={device!r} is not available: {error}") from None
    return found


class Delivery:
    """One per loader. Only the training thread calls it, and so makes every accelerator call."""

    def __init__(
        self, device: torch.device | None, pin: bool, memory_format: torch.memory_format | None
    ) -> None:
        self._device = device
        self._pin = pin
        self._memory_format = memory_format
        self.host = HostMemory()

    @property
    def sends_ahead(self) -> bool:
        """Whether it pays to call `send` one batch early."""
        return False

    def reserve_images(
        self, shape: tuple[int, ...], dtype: torch.dtype, values: torch.Tensor | None
    ) -> ImageBuffer:
        """`values`, of shape (C, 256), gives the value of each level, if all images share it."""
        channels_last = self._memory_format is torch.channels_last
        return ImageBuffer(self._allocate, shape, dtype, channels_last)

    def scratch_images(self, shape: tuple[int, ...], dtype: torch.dtype) -> ImageBuffer:
        """Plain host memory, for images that a collate_fn is yet to work on."""
        return ImageBuffer(self._allocate, shape, dtype, channels_last=False)

    def reserve(self) -> Staging:
        return Staging(self._allocate)

    def send(self, batch: Any) -> Callable[[], Any]:
        """Starts the batch on its way. The result is called when the user is to get it."""
        if self._memory_format is not None:
            batch = map_leaves(batch, self._lay_out)
        if self._pin:
            batch = pin_memory(batch)
        if self._device is not None:
            batch = map_leaves(batch, self._move, lambda node: hasattr(node, "to"))
        return lambda: batch

    def close(self) -> None:
        self.host.clear()

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.from_numpy(self.host.take(size))

    def _lay_out(self, leaf: Any) -> Any:
        dimensions = 5 if self._memory_format is torch.channels_last_3d else 4
        if isinstance(leaf, torch.Tensor) and leaf.ndim == dimensions:
            return leaf.contiguous(memory_format=self._memory_format)
        return leaf

    def _move(self, leaf: Any) -> Any:
        return leaf.to(self._device) if hasattr(leaf, "to") else leaf
