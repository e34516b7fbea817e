"""`seed=` and the generator objects that a dataset reaches."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, get_worker_info

from tests.loaders import Samples
from threadloader import DataLoader
from threadloader.isolation import reseeding

KINDS = {
    "Generator": (np.random.default_rng, lambda g: g.random()),
    "RandomState": (np.random.RandomState, lambda g: g.randn()),
    "Random": (random.Random, lambda g: g.gauss(0, 1)),
    "torch": (lambda n: torch.Generator().manual_seed(n), lambda g: torch.rand(1, generator=g)),
}
SHARED = np.random.default_rng(0)


def epochs(dataset, workers, **options):
    loader = DataLoader(dataset, None, True, num_workers=workers, seed=0, **options)
    return [list(map(float, loader)) for _ in range(2)]


def parts(kind, count):
    make, draw = KINDS[kind]
    return ConcatDataset([Samples(2, lambda s, _: draw(s.g), g=make(n)) for n in range(count)])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_of_many_generators_a_sample_seeds_only_its_own(kind, workers, monkeypatch):
    count = 40 if kind == "torch" else 8  # just enough to count as many
    with monkeypatch.context() as patch:
        patch.setattr(reseeding, "_MOST_EAGER", 999)
        expected = epochs(parts(kind, count), 1)
    calls, reseed, dataset = [], reseeding.reseed, parts(kind, count)
    before = [part.g for part in dataset.datasets]
    monkeypatch.setattr(reseeding, "reseed", lambda *both: calls.append(1) or reseed(*both))
    assert epochs(dataset, workers) == expected
    assert len(calls) <= 2 * count * (2 + max(workers, 1))  # each sample, and each worker's start
    assert all(part.g is old for part, old in zip(dataset.datasets, before, strict=True))


@pytest.mark.parametrize("workers", [0, 2])
def test_also_where_they_are_in_a_tuple(workers, monkeypatch):
    held = tuple(map(np.random.default_rng, range(20)))
    dataset = Samples(20, lambda s, index: s.held[index].random(), held=held)
    with monkeypatch.context() as patch:
        patch.setattr(reseeding, "_MOST_EAGER", 999)
        expected = epochs(dataset, 1)
    calls, reseed = [], reseeding.reseed
    monkeypatch.setattr(reseeding, "reseed", lambda *both: calls.append(1) or reseed(*both))
    assert epochs(dataset, workers) == expected
    assert len(calls) <= 2 * 20 * 3 and dataset.held is held


def test_the_numbers_are_those_of_the_first_release():
    assert epochs(parts("Generator", 6), 2)[1][:2] == [0.934860960767892, 0.5560092578971261]


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("kind", KINDS)
def test_generators_that_worker_init_fn_replaces(kind, count):
    def start(worker):
        for part in get_worker_info().dataset.datasets:
            part.g = KINDS[kind][0](worker)

    expected = epochs(parts(kind, count), 0)
    for options in ({"workers": 1}, {"workers": 3, "persistent_workers": True}):
        assert epochs(parts(kind, count), worker_init_fn=start, **options) == expected


def test_generators_that_worker_init_fn_makes():
    def start(worker):
        global MADE
        MADE, get_worker_info().dataset.own = random.Random(), np.random.default_rng()

    dataset = Samples(8, lambda s, _: s.own.random() + MADE.random())
    first, second = (epochs(dataset, workers, worker_init_fn=start) for workers in (1, 3))
    assert first == second and len({*first[0], *first[1]}) == 16


def test_a_generator_in_a_global_is_covered_and_left_as_it_was():
    dataset, before = Samples(8, lambda *_: SHARED.random()), SHARED.bit_generator.state
    assert epochs(dataset, 0) == epochs(dataset, 1) == epochs(dataset, 3)
    assert SHARED.bit_generator.state == before


def test_a_stream_keeps_the_seed_that_worker_init_fn_gives():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([self.seeded.random(), self.unseeded.random()])

    def start(worker):
        dataset = get_worker_info().dataset
        dataset.seeded, dataset.unseeded = np.random.default_rng(5), np.random.default_rng()

    def run():
        return list(DataLoader(Stream(), None, num_workers=1, seed=0, worker_init_fn=start))

    assert run() == run() and run()[0] == np.random.default_rng(5).random()
