"""The global order of `shard=True`. Saved states rely on it never changing."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ..isolation.streams import derive_seed

MOST_LISTED = 1 << 22  # a table of this many indices takes 32 MB
_ROUNDS = 6

Lookup = Callable[[np.ndarray], np.ndarray]  # from places in the order to indices


def permutation(length: int, key: int) -> Lookup:
    """A shuffle of `range(length)`. A short one is torch's; a long one is never held in memory."""
    if length <= MOST_LISTED:
        generator = torch.Generator().manual_seed(key)
        return torch.randperm(length, generator=generator, device="cpu").numpy().take
    return partial(feistel, length, [derive_seed(key, each) for each in range(_ROUNDS)])


def feistel(length: int, keys: list[int], places: np.ndarray) -> np.ndarray:
    """Enciphers each place, again and again until the result is below `length`."""
    bits = ((length - 1).bit_length() + 1) // 2
    half, mask = np.uint64(bits), np.uint64((1 << bits) - 1)
    values, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right + np.uint64(key)) & mask)
        values[pending] = left << half | right
        pending = pending[values[pending] >= length]
    return values


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)
