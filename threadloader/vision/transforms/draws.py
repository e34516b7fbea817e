"""The calls to torch's generator that torchvision makes. Each takes as much from it as theirs."""

from functools import lru_cache

import torch


def uniform(low: float, high: float) -> float:
    return torch.empty(1, device="cpu").uniform_(low, high).item()


def log_uniform(low: float, high: float) -> float:
    """With the logarithms and the exponential in float32, as the result decides roundings."""
    return torch.empty(1, device="cpu").uniform_(*_logarithms(low, high)).exp().item()


@lru_cache(maxsize=64)
def _logarithms(low: float, high: float) -> list[float]:
    return torch.tensor([low, high], device="cpu").log().tolist()


def up_to(most: int) -> int:
    return int(torch.randint(0, most + 1, (), device="cpu"))


def chance(p: float) -> bool:
    return torch.rand(1, device="cpu").item() < p
