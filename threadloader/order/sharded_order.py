"""The order of an epoch under `shard=True`."""

from collections.abc import Iterator
from typing import Any

from ..settings import Settings
from .order import Order, draw_base_seed
from .position import Position
from .sharding import ShardSampler, must_spread, unseeded_key


def shard_sampler_of(settings: Settings) -> ShardSampler:
    if not isinstance(settings.sampler, ShardSampler):
        raise ValueError("shard=True decides each rank's indices, but its sampler was replaced")
    return settings.sampler


class ShardedOrder(Order):
    """An order that follows from one key, so it resumes anywhere without a replay."""

    def __init__(self, settings: Settings, position: Position) -> None:
        super().__init__(settings, position, rank=0)
        self._shards = shard_sampler_of(settings)
        self._shards.spreads = position.spreads = must_spread(settings.on_error)
        self.shares = self._shards.shares(position.done[0][1] if position.done else 0)
        position.ranks = self.shares.ranks

    def record_start(self) -> None:
        """Records nothing: the key is all that a resume needs."""

    def start(self, indices: Iterator[Any], batches_to_skip: int) -> None:
        self.position.order_key = unseeded_key(self.position.epoch)
        if self._shards.shuffle and (self._settings.seeded or self.shares.ranks == 1):
            self.position.order_key = draw_base_seed(None)  # as RandomSampler draws its own
        super().start(self._batches_from(0), batches_to_skip)

    def resume(self, saved: Position) -> None:
        self._indices, self._count = self._batches_from(saved.delivered), saved.delivered
        self.resumed_midway = bool(saved.delivered)

    def place_of(self, number: int) -> int | None:
        if not self._settings.seeded:
            return None
        return self.shares.places(number - self.position.first_number, self._shards.rank).start

    def _batches_from(self, number: int) -> Iterator[Any]:
        assert self.position.order_key is not None
        self._shards.plan = (
            self.position.order_key,
            self.shares,
            number - self.position.first_number,
        )
        return iter(self._sampler)
