"""For `seed=`: reseeds the generator objects that a dataset owns, for every sample.

Seeding one takes up to 100 µs. So where there are many, each is replaced by a subclass that seeds
itself when a sample first uses it, which gives the same numbers.
"""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from . import kinds
from .generators import is_unseeded, reseed
from .snapshot import Snapshot
from .streams import derive_seed

_MOST_EAGER = 4
_MOST_EAGER_TORCH = 32  # they are quick to seed, and lazy ones slow every operator down a little


class Reseeder:
    """One worker's generator objects, which `restart` seeds from a sample's seed."""

    def __init__(self, generators: list[Any], paths: list[str]) -> None:
        # A generator's label goes into its seeds, so it must not depend on the number of workers.
        self._eager: dict[int, tuple[Any, int | str]] = {
            id(generator): (generator, number) for number, generator in enumerate(generators)
        }
        self._numbers = {path: number for number, path in enumerate(paths)}
        self._seed: list[int | None] = [None]  # shared with the lazy generators
        self._undo: list[Callable[[], None]] = []
        self._has_lazy_torch = False

    @property
    def has_many(self) -> bool:
        return len(self._eager) > _MOST_EAGER

    def restart(self, seed: int) -> None:
        self._seed[0] = seed
        for generator, label in self._eager.values():
            reseed(generator, derive_seed(seed, label))

    def add(self, generator: Any, variable: str) -> None:
        """Adds a generator that the worker has come upon in the middle of a sample."""
        self._eager[id(generator)] = generator, variable
        if self._seed[0] is not None:
            reseed(generator, derive_seed(self._seed[0], variable))

    def adopt(self, found: Snapshot, unseeded_only: bool) -> None:
        """Adds the generators that worker_init_fn has made."""
        for generator in found.generators:
            path = str(found.name_of(generator))
            if id(generator) not in self._eager and (not unseeded_only or is_unseeded(generator)):
                self._eager[id(generator)] = generator, self._numbers.get(path, path)
        # Those that it has replaced are still referred to from here, and from nowhere else.
        taken = {
            self._eager[key][1]: key for key in map(id, found.generators) if key in self._eager
        }
        for key, (_, label) in list(self._eager.items()):
            if taken.get(label, key) != key and key not in found.seen:
                del self._eager[key]

    def make_lazy(self, found: Snapshot, on_replace: Callable[[Any, Any], None]) -> None:
        """Replaces each generator, if the walk has found only plain references to it."""
        torch_count = sum(type(each) is torch.Generator for each, _ in self._eager.values())
        self._has_lazy_torch = torch_count > _MOST_EAGER_TORCH
        # A tuple is edited as a list, and a new one then takes its place.
        tuples = [each for each in map(found.seen.get, found.holders) if type(each) is tuple]
        lists = {id(each): list(each) for each in tuples if None not in _slots(each, found, {})}
        for key, (generator, label) in list(self._eager.items()):
            if type(generator) is torch.Generator and not self._has_lazy_torch:
                continue
            slots = _slots(generator, found, lists)
            lazy = None if None in slots else _lazy_copy(generator)
            if lazy is None:
                continue
            object.__setattr__(lazy, "_lazy", [self._seed, None, label])
            del self._eager[key]
            self._replace(slots, generator, lazy)
            on_replace(generator, lazy)
        for old in (each for each in tuples if id(each) in lists):
            self._replace(_slots(old, found, {}), old, new := tuple(lists[id(old)]))
            on_replace(old, new)

    def _replace(self, slots: list[Any], old: Any, new: Any) -> None:
        for holder, name in slots:
            holder[name] = new
            self._undo.append(partial(_put_back, holder, name, new, old))

    def operator_hook(self) -> AbstractContextManager[Any]:
        """The context that samples must be loaded in, once `make_lazy` has run."""
        return _SeedsArguments() if self._has_lazy_torch else nullcontext()

    def restore(self) -> None:
        """Puts the original generators back, which matters where the dataset is not a copy."""
        while self._undo:
            self._undo.pop()()


class _SeedsArguments(TorchFunctionMode):
    """A torch mode that seeds a generator when it is passed to an operator.

    Operators use a generator without looking up any attribute, which is how others are noticed.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lazy, kwargs = _lazy_class(torch.Generator), kwargs or {}
        for argument in (kwargs.get("generator"), *args):
            if type(argument) is lazy:
                argument.initial_seed()
        return func(*args, **kwargs)


def _slots(value: Any, found: Snapshot, stand_ins: dict[int, Any]) -> list[Any]:
    holders = found.holders.get(id(value), [(None, None)])
    return [_slot(value, stand_ins.get(id(holder), holder), key) for holder, key in holders]


def _slot(generator: Any, holder: Any, key: Any) -> tuple[Any, Any] | None:
    """The list or dict, and the key, under which `holder` keeps the generator."""
    container = holder if type(holder) in (list, dict) else kinds.instance_dict(holder)
    with suppress(LookupError):
        if container[key] is generator:
            return container, key
    return None


def _put_back(holder: Any, key: Any, lazy: Any, generator: Any) -> None:
    with suppress(LookupError):
        if holder[key] is lazy:
            holder[key] = generator


def _lazy_copy(generator: Any) -> Any:
    kind: Any = type(generator)
    if kind in (np.random.Generator, np.random.RandomState):
        return _lazy_class(kind)(generator._bit_generator)
    if kind is torch.Generator and generator.device.type == "cpu":
        return _lazy_class(kind)()
    return _lazy_class(kind)(0) if kind is random.Random else None


@cache
def _lazy_class(kind: Any) -> Any:
    class Lazy(kind):
        _lazy: Any = [None], None, None  # the current seed, the one that it has, and its label

        def __getattribute__(self, name: str) -> Any:
            state = object.__getattribute__(self, "_lazy")
            seed = state[0][0]
            if seed is not state[1]:
                state[1] = seed
                reseed(self, derive_seed(seed, state[2]))
            return kind if name == "__class__" else kind.__getattribute__(self, name)

    Lazy.__name__ = Lazy.__qualname__ = kind.__name__
    return Lazy
