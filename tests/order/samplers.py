"""The ways in which people decide an epoch's order."""

import random

import numpy as np
import torch
from torch.utils.data import WeightedRandomSampler


class Rewinding:
    """Holds its place, and resets it on reaching the end."""

    def __init__(self, count):
        self.count, self.place, self.round = count, 0, 0

    def __iter__(self):
        order = random.Random(self.round).sample(range(self.count), self.count)
        while self.place < self.count:
            self.place += 1
            yield order[self.place - 1]
        self.place, self.round = 0, self.round + 1

    def state_dict(self):
        return {"place": self.place, "round": self.round}

    def load_state_dict(self, state):
        self.place, self.round = state["place"], state["round"]


class OwnGenerator:
    def __init__(self, count):
        self.count, self.rng = count, np.random.default_rng(1)

    def __iter__(self):
        return iter(self.rng.permutation(self.count))


class NumpyGlobal(OwnGenerator):
    def __iter__(self):
        return iter(np.random.permutation(self.count))


class CountsAtStart:
    """Its state decides the order, and does not hold its place in it."""

    def __init__(self, count):
        self.count, self.round = count, 0

    def __iter__(self):
        self.round += 1
        yield from random.Random(self.round).sample(range(self.count), self.count)

    def state_dict(self):
        return {"round": self.round}

    def load_state_dict(self, state):
        self.round = state["round"]


class CountsAtEnd(CountsAtStart):
    def __iter__(self):
        yield from random.Random(self.round).sample(range(self.count), self.count)
        self.round += 1


class CountsItsEpoch:
    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        yield from random.Random(self.epoch).sample(range(self.count), self.count)


ORDERS = {
    "counts at start": lambda count: {"sampler": CountsAtStart(count)},
    "counts at end": lambda count: {"sampler": CountsAtEnd(count)},
    "counts its epoch": lambda count: {"sampler": CountsItsEpoch(count)},
    "sequential": lambda count: {},
    "shuffle": lambda count: {"shuffle": True},
    "generator": lambda count: {"shuffle": True, "generator": torch.Generator().manual_seed(2)},
    "weighted": lambda count: {"sampler": WeightedRandomSampler([1] * count, count)},
    "stateful": lambda count: {"sampler": Rewinding(count)},
    "own generator": lambda count: {"sampler": OwnGenerator(count)},
    "numpy": lambda count: {"sampler": NumpyGlobal(count)},
}
