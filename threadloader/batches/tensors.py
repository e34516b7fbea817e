"""Copies, lays out and moves one leaf of a batch, and keeps its type and attributes."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from .structure import moves_itself

# The dimensions from the outermost in memory to the innermost.
_ORDERS = {
    torch.contiguous_format: (0, 1, 2, 3),
    torch.channels_last: (0, 2, 3, 1),
    torch.channels_last_3d: (0, 2, 3, 4, 1),
}


def is_strided(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested


def is_host_data(leaf: Any) -> bool:
    """Whether it is a CPU tensor that its bytes, shape and attributes describe in full."""
    return (
        is_strided(leaf)
        and leaf.is_cpu
        and not (leaf.requires_grad or leaf.is_quantized)
        and type(leaf).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def strides_of(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order):
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return tuple(strides)


def format_strides(
    shape: Sequence[int], memory_format: torch.memory_format | None
) -> tuple[int, ...] | None:
    """Returns the format's strides, or None if it does not apply to so many dimensions."""
    if memory_format is None or len(shape) != len(_ORDERS[memory_format]):
        return None
    return strides_of(shape, _ORDERS[memory_format])


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the tensor's strides, or contiguous ones if its own leave gaps or overlap."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if tensor.permute(order).is_contiguous():
        return tensor.stride()
    return strides_of(tensor.shape, range(tensor.ndim))


def tensor_on(
    block: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """Returns a tensor on the block's own storage that autograd does not take for a view."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(
        block.untyped_storage(), 0, shape, strides
    )


def copy_into(block: torch.Tensor, tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    twin = tensor_on(block, tensor.dtype, tensor.shape, strides)
    return with_type_of(tensor, twin.copy_(tensor.as_subclass(torch.Tensor)))


def with_type_of(original: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """Gives `twin` the subclass and the attributes that an operation on `original` dropped."""
    if twin is original or isinstance(original, torch.nn.Parameter):
        return twin
    if type(twin) is torch.Tensor and type(original) is not torch.Tensor:
        twin = twin.as_subclass(type(original))
    for name, value in vars(original).items():
        vars(twin).setdefault(name, value)
    return twin


def lay_out(leaf: Any, memory_format: torch.memory_format | None) -> Any:
    """Returns the leaf in `memory_format`. It compares strides: with one channel a tensor is
    contiguous in both formats, and yet they decide the layout that a convolution takes."""
    if is_strided(leaf) and format_strides(leaf.shape, memory_format) not in (None, leaf.stride()):
        return with_type_of(leaf, leaf.clone(memory_format=memory_format))
    return leaf


def move(leaf: Any, device: torch.device, non_blocking: bool = False) -> Any:
    if not moves_itself(leaf):
        return leaf
    if non_blocking and _takes_non_blocking(type(leaf).to):
        moved = leaf.to(device, non_blocking=True)
    else:
        moved = leaf.to(device)
    if isinstance(leaf, torch.Tensor):
        return with_type_of(leaf, moved)
    return leaf if moved is None else moved  # some work in place and return nothing


@lru_cache(maxsize=64)
def _takes_non_blocking(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind_partial(non_blocking=True)
    except (TypeError, ValueError):  # it does not, or it is written in C
        return method is torch.Tensor.to
    return True
