import random
import time
import warnings

import numpy as np
import pytest
from torch.utils.data import ChainDataset, DistributedSampler, IterableDataset

from tests.loaders import Shards
from threadloader import DataLoader

pytestmark = pytest.mark.filterwarnings("error")


def distributed(**options):
    return DataLoader(range(8), 2, sampler=DistributedSampler(range(8), 2, 0, **options))


def test_a_forgotten_set_epoch_warns_once():
    list(loader := distributed())
    with pytest.warns(UserWarning, match="set_epoch") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


def test_a_peek_a_resume_and_a_fixed_order_do_not_warn():
    loader, fixed = distributed(), distributed(shuffle=False)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 1
    for epoch in (1, 2):
        loader.sampler.set_epoch(epoch)
        assert len(list(loader)) == len(list(fixed)) == 2


class FromEntropy(IterableDataset):
    def __iter__(self):
        return iter(self.order())

    def order(self):
        return np.random.default_rng().permutation(4)


class FromClock(IterableDataset):
    def __iter__(self):
        yield from random.Random(time.time()).sample(range(4), 4)


class Seeded(IterableDataset):
    def __init__(self):
        self.rng = random.Random()

    def __iter__(self):
        return iter([random.Random(3).random(), self.rng.random()])


@pytest.mark.parametrize("stream", [FromEntropy(), FromClock(), ChainDataset([FromClock()])])
def test_a_stream_with_its_own_source_warns_once_before_any_batch(stream):
    assert len(list(DataLoader(stream))) == 4
    loader = DataLoader(stream, seed=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        iter(loader)
        assert "seed= does not reach" in str(caught[0].message)
        list(loader)
    assert len(caught) == 1


@pytest.mark.parametrize("make", [Seeded, lambda: Shards([3])])
def test_a_stream_that_the_seed_decides_does_not_warn(make):
    assert str(list(DataLoader(make(), seed=0))) == str(list(DataLoader(make(), seed=0)))
