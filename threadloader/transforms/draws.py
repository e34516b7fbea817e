"""The random numbers behind every transform."""

import math
import random
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch


class Draws:
    """Each method takes from a generator what torchvision's own call would, with that result."""

    def generator(self) -> torch.Generator | None:
        """The generator to draw from. None stands for torch's default one."""
        return None

    def python(self) -> Any:
        """The `random` module, or a generator in its place."""
        return random

    def uniform(self, low: float, high: float) -> float:
        return torch.empty(1, device="cpu").uniform_(low, high, generator=self.generator()).item()

    def up_to(self, most: int) -> int:
        return int(torch.randint(most + 1, (), device="cpu", generator=self.generator()))

    def is_below(self, limit: float) -> bool:
        return self.uniform(0, 1) < limit

    def chance(self, p: float, or_equal: bool = False) -> bool:
        return self.is_below(limit_of(p, or_equal))

    def log_uniform(self, low: float, high: float) -> float:
        return exp(self.uniform(*logarithms(low, high)))

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count, device="cpu", generator=self.generator()).tolist()

    def pick(self, count: int, weights: Sequence[float] | None, as_v2: bool) -> int:
        if not as_v2:  # the one draw for which v1 uses Python's generator
            return self.python().choices(range(count), weights)[0]
        chances = torch.tensor(weights or [1.0] * count, device="cpu")
        return int(torch.multinomial(chances, 1, generator=self.generator()))

    def normal(self, *shape: int) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.normal_(generator=self.generator())


def limit_of(p: float, or_equal: bool) -> float:
    """What a roll must be below. torchvision compares in float32."""
    limit = float(np.float32(p))
    return math.nextafter(limit, math.inf) if or_equal else limit


def exp(power: float) -> float:
    """torch's own exponential, whose last bit can decide a rounding."""
    return torch.tensor([power], device="cpu").exp().item()


@lru_cache(maxsize=64)
def logarithms(low: float, high: float) -> list[float]:
    return torch.tensor([low, high], dtype=torch.float32, device="cpu").log().tolist()
