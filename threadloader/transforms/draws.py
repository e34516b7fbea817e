"""The random numbers behind every transform.

Normally each function makes the call to torch's generator that torchvision makes, and takes as
much from it. Inside `keyed` they have the same distributions, cost far less, and touch no state
that another thread can see.
"""

import math
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np
import torch

from ..isolation.torch_random import draw

_CPU = torch.device("cpu")
_DTYPES = torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64
_UNIFORM, _RANDOM = torch.Tensor.uniform_, torch.Tensor.random_


class _Source(threading.local):
    keyed: random.Random | None = None

    @torch.inference_mode(False)
    def __init__(self) -> None:
        """Has a tensor of each dtype to draw into, and a way to read it."""
        tensors = (torch.empty(1, device=_CPU, dtype=dtype) for dtype in _DTYPES)
        # torch's own item() lets go of the GIL.
        self.out = {
            out.dtype: (out, out.item if out.dtype is torch.bfloat16 else out.numpy().item)
            for out in tensors
        }


_source = _Source()


@contextmanager
def keyed(seed: int) -> Iterator[None]:
    before, _source.keyed = _source.keyed, random.Random(seed)
    try:
        yield
    finally:
        _source.keyed = before


def uniform(low: float, high: float) -> float:
    if _source.keyed:
        return _source.keyed.uniform(low, high)
    out, read = _source.out[torch.get_default_dtype()]
    draw(_UNIFORM, out, low, high)
    return read()


def log_uniform(low: float, high: float) -> float:
    if _source.keyed:
        return math.exp(uniform(math.log(low), math.log(high)))
    # With the logarithms and the exponential in float32, as the result decides roundings.
    out, read = _source.out[torch.get_default_dtype()]
    draw(_UNIFORM, out, *_logarithms(low, high)).exp_()
    return read()


@lru_cache(maxsize=64)
def _logarithms(low: float, high: float) -> list[float]:
    return torch.tensor([low, high], device="cpu").log().tolist()


def up_to(most: int) -> int:
    if _source.keyed:
        return _source.keyed.randint(0, most)
    out, read = _source.out[torch.int64]
    draw(_RANDOM, out, 0, most + 1)
    return int(read())


def chance(p: float, or_equal: bool = False) -> bool:
    return is_below(uniform(0, 1), p, or_equal)


def is_below(roll: float, p: float, or_equal: bool) -> bool:
    """Whether a random number is below the probability `p`.

    Compares as torchvision does, in float32, which decides one roll in 16 million.
    """
    if abs(roll - p) > 1e-6 or _source.keyed:
        return roll < p
    return bool(roll <= np.float32(p) if or_equal else roll < np.float32(p))


def permutation(count: int) -> list[int]:
    if _source.keyed:
        return _source.keyed.sample(range(count), count)
    return draw(partial(torch.randperm, device=_CPU), count).tolist()


def pick(count: int, weights: Sequence[float] | None, as_v2: bool) -> int:
    if _source.keyed or not as_v2:  # the one draw for which v1 uses Python's generator
        return (_source.keyed or random).choices(range(count), weights)[0]
    return int(torch.multinomial(torch.tensor(weights or [1.0] * count, device="cpu"), 1))


def normal(*shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(up_to(1 << 62)) if _source.keyed else None
    return torch.empty(shape, dtype=torch.float32, device="cpu").normal_(generator=generator)
