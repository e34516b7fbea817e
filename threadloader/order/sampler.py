"""Reads and restores what decides a sampler's order."""

import copy
from typing import Any

from ..isolation.generators import is_generator
from .stateful import is_stateful, snapshot_of

_RANK_NAMES = ("rank", "data_parallel_rank", "dp_rank")  # torch's, and Megatron's and its kin's


def samplers_in(sampler: Any) -> list[Any]:
    """Returns a sampler and the samplers inside it, the outermost first."""
    chain: list[Any] = []
    while sampler is not None and all(sampler is not each for each in chain):
        chain.append(sampler)
        names = getattr(sampler, "__dict__", {})
        sampler = names.get("sampler", names.get("batch_sampler"))
    return chain


def rank_of(sampler: Any) -> int | None:
    """The rank whose share a sampler gives, if it says. Tensor-parallel peers have the same."""
    ranks = (getattr(each, name, None) for each in samplers_in(sampler) for name in _RANK_NAMES)
    return next((rank for rank in ranks if type(rank) is int), None)


class SamplerState:
    """The state_dict(), epoch and random generators of a sampler and the samplers inside it."""

    def __init__(self, sampler: Any, loader_generator: object) -> None:
        chain = samplers_in(sampler)
        self.stateful: Any = next(filter(is_stateful, chain), None)
        self._with_epoch: Any = next(filter(_counts_epochs, chain), None)
        held = (value for each in chain for value in getattr(each, "__dict__", {}).values())
        owned = filter(is_generator, [loader_generator, *held])
        self.generators = list({id(each): each for each in owned}.values())

    @property
    def epoch(self) -> int | None:
        return getattr(self._with_epoch, "epoch", None)

    def set_epoch(self, epoch: int | None) -> None:
        if self._with_epoch is not None and epoch is not None:
            self._with_epoch.set_epoch(epoch)

    def snapshot(self) -> Any:
        try:
            return None if self.stateful is None else snapshot_of(self.stateful)
        except Exception:  # torch's loader never asks, so it must not matter; a replay serves
            return None

    def load(self, state: Any) -> None:
        if self.stateful is not None and state is not None:
            self.stateful.load_state_dict(copy.deepcopy(state))


def _counts_epochs(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and type(getattr(sampler, "epoch", None)) is int


def adapted(sampler: Any) -> Any:
    """The sampler, or what an integration has it put in its own place."""
    adapt = getattr(type(sampler), "_adapt_for_threadloader", None)
    return adapt(sampler) if adapt else sampler
