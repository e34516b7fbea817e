"""The calls to torch's generator that torchvision makes. Each takes as much from it as theirs."""

import torch


def uniform(low: float, high: float) -> float:
    return torch.empty(1, device="cpu").uniform_(low, high).item()


def log_uniform(log_low: float, log_high: float) -> float:
    """With the exponential in float32, as the result decides roundings."""
    return torch.empty(1, device="cpu").uniform_(log_low, log_high).exp().item()


def up_to(most: int) -> int:
    return int(torch.randint(0, most + 1, (), device="cpu"))


def chance(p: float) -> bool:
    return torch.rand(1, device="cpu").item() < p
