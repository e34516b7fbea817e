"""Copies batches to a GPU on a stream of their own, while the training step runs."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .levels import Levels
from .pinned import PinnedMemory
from .structure import map_leaves, moves_itself
from .tensors import is_host_data, lay_out, move

# A loop that never waits for the GPU would otherwise fill its memory with batches.
_MAX_BATCHES_AHEAD = 3


class CudaTransfer:
    def __init__(
        self, device: torch.device, pinned: PinnedMemory, memory_format: torch.memory_format | None
    ) -> None:
        self._device = device
        self._pinned = pinned
        self._memory_format = memory_format
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._handed_over: deque[torch.cuda.Event] = deque()

    def send(self, batch: Any) -> Callable[[], Any]:
        """Starts the copy. The batch may be dropped at any time: its device memory returns to the
        side stream, behind its own copy, and torch's allocator guards its pinned memory."""
        index = self._device.index
        device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        copies: list[torch.Tensor] = []

        def start_copy(leaf: Any) -> Any:
            # Anything else may hold device memory that record_stream would not reach.
            if type(leaf) is not torch.Tensor or not is_host_data(leaf):
                return leaf
            copies.append(move(leaf, device, non_blocking=True))
            return copies[-1]

        # Outside this, leaving the stream would select the current GPU and create a context there.
        with torch.cuda.device(device):
            while len(self._handed_over) > _MAX_BATCHES_AHEAD:
                self._handed_over.popleft().synchronize()
            if device.index not in self._streams:
                self._streams[device.index] = torch.cuda.Stream(device)
            side = self._streams[device.index]
            batch = self._pinned.pin(batch)
            with torch.cuda.stream(side):
                batch = map_leaves(batch, start_copy, moves_itself)
                copied = side.record_event()
        return partial(self._hand_over, batch, device, copies, copied)

    def _hand_over(
        self, batch: Any, device: torch.device, copies: list[torch.Tensor], copied: torch.cuda.Event
    ) -> Any:
        """Finishes the batch on the loop's stream, where the model can reuse temporary memory."""

        def finish(leaf: Any) -> Any:
            if isinstance(leaf, Levels):
                return leaf.look_up()
            return move(leaf, device, non_blocking=True)

        with torch.cuda.device(device):
            stream = torch.cuda.current_stream(device)
            stream.wait_event(copied)
            for tensor in copies:
                tensor.record_stream(stream)
            batch = map_leaves(
                batch, finish, lambda node: isinstance(node, Levels) or moves_itself(node)
            )
            if self._memory_format is not None:
                batch = map_leaves(batch, partial(lay_out, memory_format=self._memory_format))
            self._handed_over.append(stream.record_event())
        return batch
