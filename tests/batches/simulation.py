"""Puts the model of a machine behind torch's own interface, so that the loader runs unchanged.

A tensor "on the device" is a CPU tensor whose storage the machine knows. Values are computed at
once, and the machine judges whether the order of the work would have made them right.
"""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from .machine import Machine

_READ_BY_HOST = {"item", "tolist", "equal", "__bool__", "__int__", "__float__"}


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class _Intercept(TorchFunctionMode):
    def __init__(self, machine, kind):
        super().__init__()
        self.machine, self.kind = machine, kind
        self.bytes_pinned_by_copy = 0  # on the training thread

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu"):
            return self._to(*args, **kwargs) if name == "to" else self._to(args[0], "cpu")
        if name == "is_pinned":
            return self.machine.pinned_block(args[0]) is not None
        if name == "pin_memory":
            return args[0] if self.machine.pinned_block(args[0]) else self._pinned(args[0])
        if kwargs.pop("pin_memory", False):
            return self._pinned(func(*args, **kwargs), copies=False)
        if name == "copy_" and self.machine.pinned_block(args[0]):
            self.bytes_pinned_by_copy += args[0].nbytes
        return self._operate(func, args, kwargs)

    def _device_of(self, tensor):
        block = self.machine.device_block(tensor)
        return torch.device(self.kind, block.home.index) if block else tensor.device

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", None)
        if name == "device":
            return self._device_of(tensor)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{self._device_of(tensor).type}"
        return getter(tensor)

    def _pinned(self, tensor, copies=True):
        if self.kind == "mps":
            self.machine.faults.append("memory pinned for MPS")
        pinned = self.machine.pin(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        if copies:
            self.bytes_pinned_by_copy += tensor.nbytes
            pinned.copy_(tensor)
        return pinned

    def _to(self, tensor, *args, **kwargs):
        machine = self.machine
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == self.kind:
            device = torch.device(self.kind, machine.index_of(device))
        if device in (None, self._device_of(tensor)):
            return self._operate(torch.Tensor.to, (tensor, dtype or tensor.dtype), {})
        moved, source = tensor.to("cpu", dtype, copy=True), machine.device_block(tensor)
        if source:
            stream = machine.current_stream(source.home.index)
            machine.run(stream, reads=[source])
            stream.synchronize()
        if device.type == self.kind:
            if self.kind == "mps" and moved.dtype in (torch.float64, torch.complex128):
                raise TypeError("the MPS framework doesn't support float64")
            if self.kind == "mps" and non_blocking:
                machine.faults.append("MPS may read freed memory after a non-blocking copy")
            stream = machine.current_stream(device)
            machine.allocate(moved, stream)
            machine.upload(tensor, moved, stream, non_blocking)
        return moved

    def _operate(self, func, args, kwargs):
        machine, name, index = self.machine, func.__name__, None
        tensors = _tensors_in([*args, *kwargs.values()])
        blocks = [block for each in tensors if (block := machine.device_block(each))]
        if blocks:
            index = blocks[0].home.index
            if len({self._device_of(each) for each in tensors if each.ndim}) > 1:
                raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if torch.device(kwargs.get("device") or "cpu").type == self.kind:
            index, kwargs["device"] = machine.index_of(kwargs["device"]), "cpu"
        result = func(*args, **kwargs)
        if index is None:
            return result
        stream = machine.current_stream(index)
        outputs = _tensors_in(result)
        fresh = [each for each in outputs if not machine.device_block(each)]
        for each in fresh:
            machine.allocate(each, stream)
        in_place = "out" in kwargs or (name.endswith("_") and not name.endswith("__"))
        if fresh or in_place or name in _READ_BY_HOST:  # otherwise a view, or metadata
            machine.run(stream, blocks, [machine.device_block(each) for each in outputs])
        if name in _READ_BY_HOST:
            stream.synchronize()
        return result


@contextmanager
def simulate(kind):
    """Yields a Machine with two CUDA devices, or one that keeps the rules of MPS."""
    machine = Machine()
    machine.intercept = _Intercept(machine, kind)

    def record_stream(tensor, stream):
        machine.device_block(tensor).recorded.add(stream)

    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: machine.current,
        "set_device": machine.set_device,
        "device": machine.on_device,
        "Stream": machine.new_stream,
        "stream": machine.on_stream,
        "current_stream": machine.current_stream,
        "synchronize": machine.synchronize,
        "memory_allocated": machine.memory_allocated,
        "memory_reserved": machine.memory_reserved,
        "empty_cache": lambda: None,
        "_sleep": lambda cycles: machine.run(machine.current_stream()),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
        if kind == "mps":
            patch.setattr(torch.mps, "device_count", lambda: 1)
        else:
            for name, stand_in in cuda.items():
                patch.setattr(torch.cuda, name, stand_in)
            patch.setattr(torch.Tensor, "record_stream", record_stream)
            has_context = machine.contexts.__contains__
            patch.setattr(torch._C, "_cuda_hasPrimaryContext", has_context, raising=False)
        with machine.intercept:
            yield machine
            machine.synchronize()
