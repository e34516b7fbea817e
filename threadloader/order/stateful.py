"""Takes the state of a sampler or dataset that goes on running ahead of the training loop."""

import copy
import zlib
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch

_MOST_ITEMS_COPIED = 64  # a longer list's items are taken to be data that nobody edits in place


def is_stateful(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):  # whose state is its weights
        return False
    return all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))


def snapshot_of(value: Any) -> Any:
    """Copies `value.state_dict()`. It runs for every batch, so a deepcopy would be too slow."""
    return _detached(value.state_dict())


def fingerprint(value: Any, crc: int = 0) -> int:
    """A CRC of the numbers, strings and arrays in `value`, the same in any process."""
    if isinstance(value, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # one that numpy cannot show
            value = value.detach().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return crc if value.dtype.hasobject else zlib.crc32(value.tobytes(), crc)
    if isinstance(value, bytes):
        return zlib.crc32(value, crc)
    if type(value) in (bool, int, float, str):
        return zlib.crc32(f"{value!a},".encode(), crc)
    if isinstance(value, set):  # whose order changes from process to process
        return fingerprint(len(value), crc)
    if isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            crc = fingerprint(item, crc)
    return crc


def _detached(state: Any) -> Any:
    if isinstance(state, torch.Tensor):
        return state.clone()
    if not isinstance(state, dict | list | set | np.ndarray):
        return state
    twin = copy.copy(state)
    if isinstance(twin, dict | list) and len(twin) <= _MOST_ITEMS_COPIED:
        for key in twin if isinstance(twin, dict) else range(len(twin)):
            twin[key] = _detached(twin[key])
    return twin
