"""The loader's arguments, as the typed and frozen value that every lower layer reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader as TorchLoader

from .cache.sizes import check_size
from .isolation.scope import ISOLATIONS

_CHOICES: dict[str, tuple[object, ...]] = {
    "memory_format": (None, torch.contiguous_format, torch.channels_last, torch.channels_last_3d),
    "native": (None, True, False),
    "on_error": ("raise", "skip"),
    "isolation": ISOLATIONS,
    "shard": (False, True),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments that threadloader adds to torch's. `DataLoader` describes them.

    A new option is a field here, and a keyword of the same name in `DataLoader.__init__`. That
    puts it into `Settings`, keeps it apart from a subclass's attributes, and carries it through
    the rebuilding that Lightning and Accelerate do.
    """

    device: torch.device | None = None
    memory_format: torch.memory_format | None = None
    native: bool | None = None
    seed: int | None = None
    on_error: str = "raise"
    isolation: str = "auto"
    shard: bool = False
    cache: int | None = None  # in bytes

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")
        if self.native is not None:
            object.__setattr__(self, "native", bool(self.native))
        object.__setattr__(self, "cache", check_size(self.cache))
        if self.seed is None:
            return
        if isinstance(self.seed, bool) or not isinstance(self.seed, Integral):
            raise TypeError(f"seed must be an int or None, got {self.seed!r}")
        if self.isolation == "none":
            raise ValueError(
                'seed needs random streams of its own, which isolation="none" rules out'
            )
        object.__setattr__(self, "seed", int(self.seed))


OPTION_NAMES = tuple(field.name for field in fields(Options))


def length_of(dataset: Any) -> int:
    """0 if it has none."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return 0


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """Our options and torch's arguments, read from a loader when an epoch starts."""

    dataset: Any
    sampler: Iterable[Any]
    index_sampler: Any  # the batch sampler, or the sampler if there is no batching
    batched: bool
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    generator: torch.Generator | None
    num_workers: int
    prefetch_factor: int | None
    in_order: bool
    timeout: float

    @classmethod
    def of(cls, loader: TorchLoader[Any]) -> "Settings":
        """Reads any torch loader. One that is not ours has the default options."""
        names = {each.name for each in fields(cls)} - {*OPTION_NAMES, "index_sampler", "batched"}
        values = {name: getattr(loader, name) for name in names}
        values |= getattr(loader, "_threadloader_options", {})
        if values.get("shard"):  # one rank's state must tell what all of them have delivered
            values["in_order"] = True
        return cls(**values, index_sampler=loader._index_sampler, batched=loader._auto_collation)

    @property
    def prefetch_per_worker(self) -> int:
        return (self.prefetch_factor or 0) if self.threaded else 0

    @property
    def seeded(self) -> bool:
        return self.seed is not None

    @property
    def threaded(self) -> bool:
        return self.num_workers > 0

    @property
    def defers_images(self) -> bool:
        return self.native is not False and self.isolation != "none"

    @property
    def dataset_length(self) -> int:
        return length_of(self.dataset)

    @property
    def iterable(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)
