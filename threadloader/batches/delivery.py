"""Brings finished batches into the form and onto the device that the user asked for."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .cuda import CudaTransfer
from .host import HostMemory
from .pinned import PinnedMemory
from .produced import Produced
from .staging import Staging
from .structure import map_leaves, moves_itself
from .tensors import lay_out, move, with_type_of

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def check_device(device: Any) -> torch.device | None:
    """Returns `device` as a torch.device. Raises if this machine does not have it."""
    if device is None:
        return None
    try:
        found = torch.device(device)
        _require(found)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise RuntimeError(f"device={device!r} is not available: {reason}") from None
    return found


def _require(device: torch.device) -> None:
    if device.type not in ("cuda", "mps"):
        torch.empty(0, device=device)
        return
    # Counting creates no context. The program may be yet to choose its GPU, or to fork.
    count = (torch.cuda if device.type == "cuda" else torch.mps).device_count()
    if (device.index or 0) >= count:
        raise RuntimeError(
            f"torch {torch.__version__} finds {count} {device.type.upper()} device(s) here. "
            "Pass one that exists, or device=None to keep batches on the CPU."
        )


class Delivery:
    """Reserves memory for batches and moves them to the device, on the training thread alone."""

    def __init__(
        self, device: torch.device | None, pin: bool, memory_format: torch.memory_format | None
    ) -> None:
        self._device = device
        self._memory_format = memory_format
        self._host = HostMemory()
        self._pinned: PinnedMemory | None = None
        self._cuda: CudaTransfer | None = None
        self._narrows = device is not None and device.type == "mps"
        self._has_narrowed = False
        if device is not None and device.type == "cuda":
            self._pinned = PinnedMemory(device)
            self._cuda = CudaTransfer(device, self._pinned, memory_format)
        elif pin and (device is None or device.type == "cpu"):
            self._pinned = PinnedMemory(None)

    @property
    def sends_ahead(self) -> bool:
        """Whether it pays to call `send` one batch early."""
        return self._cuda is not None

    def reserve(self) -> Staging:
        """Reserves one batch's memory, so that no worker pins any."""
        if self._pinned is None:
            staging = Staging(self._host.take, self._memory_format)
        else:  # A GPU changes the layout faster than a worker.
            staging = self._pinned.reserve(
                self._host.take, None if self._cuda else self._memory_format
            )
        staging.images_channels_last = self._memory_format is torch.channels_last
        staging.sends_levels = self._cuda is not None
        return staging

    def send(self, batch: Any) -> Callable[[], Any]:
        """Starts the transfer. Returns a function that gives the batch when the loop needs it."""
        if isinstance(batch, Produced):
            return self._send_produced(batch)
        if self._cuda is not None:
            return self._cuda.send(batch)
        if self._narrows:
            batch = map_leaves(batch, self._narrow)
        if self._memory_format is not None:
            batch = map_leaves(batch, partial(lay_out, memory_format=self._memory_format))
        if self._device is not None:
            # Blocking: MPS may read the source of any other copy after it has been freed.
            batch = map_leaves(batch, partial(move, device=self._device), moves_itself)
        if self._pinned is not None:
            batch = self._pinned.pin(batch)
        return lambda: batch

    def _send_produced(self, produced: Produced) -> Callable[[], Any]:
        if self._cuda is None:
            return self.send(produced.hand_over())
        receive_rest = self._cuda.send(produced.batch)  # which starts on host tensors alone

        def receive() -> Any:
            produced.hand_over()
            return receive_rest()

        return receive

    def close(self) -> None:
        self._host.clear()

    def _narrow(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or leaf.dtype not in _NARROWER:
            return leaf
        if not self._has_narrowed:
            self._has_narrowed = True
            warnings.warn(
                "MPS has no float64, so this loader delivers float32 in its place. Python floats "
                "collate to float64; return float32 from the dataset to avoid this notice.",
                stacklevel=1,
            )
        return with_type_of(leaf, leaf.to(_NARROWER[leaf.dtype]))
