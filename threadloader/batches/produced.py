"""Orders the loop's use of CUDA tensors after the work of the thread that made them.

Each thread has its own current stream. Between processes, torch's IPC adds such an event.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch

_OBJECT_DEPTH = 3  # objects further in are more likely the dataset's machinery than its samples
_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})


class Produced(NamedTuple):
    """A batch that holds CUDA tensors, with an event behind the worker's work on each GPU."""

    batch: Any
    tensors: list[torch.Tensor]
    events: dict[torch.device, torch.cuda.Event]

    def hand_over(self) -> Any:
        """Makes the batch safe on the calling thread's current streams, and returns it."""
        streams = {device: torch.cuda.current_stream(device) for device in self.events}
        for device, event in self.events.items():
            streams[device].wait_event(event)
        for tensor in self.tensors:  # or its memory could go to a later batch too early
            tensor.record_stream(streams[tensor.device])
        return self.batch


def mark_produced(batch: Any) -> Any:
    """Records an event behind the worker's CUDA work, and wraps the batch as `Produced`.

    A batch with no CUDA tensor is returned as it is.
    """
    tensors: list[torch.Tensor] = []
    _collect(batch, _OBJECT_DEPTH, set(), tensors)
    if not tensors:
        return batch
    devices = {tensor.device for tensor in tensors}
    events = {device: torch.cuda.current_stream(device).record_event() for device in devices}
    return Produced(batch, [each for tensor in tensors for each in _dense_parts(tensor)], events)


def _collect(node: Any, depth: int, seen: set[int], found: list[torch.Tensor]) -> None:
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, torch.Tensor):
        if node.is_cuda:
            found.append(node)
        return
    parts: list[Any] = []
    if isinstance(node, dict):
        parts += dict.values(node)
    elif isinstance(node, list | tuple):
        parts += node
    elif depth and not isinstance(node, type | ModuleType):
        # By its attributes, since a mapping's or a sequence's own methods may compute.
        depth -= 1
        parts += getattr(node, "__dict__", {}).values()
        parts += (getattr(node, name, None) for name in getattr(type(node), "__slots__", ()))
    for part in parts:
        if type(part) not in _ATOMS:
            _collect(part, depth, seen, found)


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the dense tensors that make up a tensor, since record_stream takes no others."""
    if tensor.is_nested:
        offsets = [tensor.offsets()] if tensor.layout is torch.jagged else []  # type: ignore[attr-defined]
        return [tensor.values(), *offsets]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]
