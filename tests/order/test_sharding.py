import itertools
import pickle
import random
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler
from torchvision import transforms as v1

from tests.loaders import Samples, Shards, as_rank, assert_matches_fork, assert_same, draw, on_ranks
from tests.pictures import make_folder, train_recipe
from threadloader import DataLoader
from threadloader.datasets import ImageFolder


def sharded(count, batch_size, shuffle=True, **options):
    return DataLoader(Samples(count), batch_size, shuffle, collate_fn=list, shard=True, **options)


def in_global_order(ranks):
    return [
        i for step in itertools.zip_longest(*ranks, fillvalue=[]) for each in step for i in each
    ]


@settings(max_examples=150)
@given(st.integers(1, 60), st.integers(1, 6), st.integers(1, 6), st.booleans(), st.booleans())
def test_ranks_share_out_the_plain_loaders_order(count, batch_size, ranks, shuffle, drop_last):
    def epoch():
        loader = sharded(count, batch_size, shuffle, drop_last=drop_last, seed=3)
        batches = list(loader)
        assert (len(loader), len(loader.sampler)) == (len(batches), sum(map(len, batches)))
        return batches

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shares = on_ranks(ranks, epoch)
    kept = count - count % (ranks * batch_size) * drop_last
    order = list(DataLoader(Samples(count), None, shuffle, seed=3))
    assert in_global_order(shares) == order[:kept]
    assert all(1 <= len(batch) <= batch_size for share in shares for batch in share)
    can_be_even = drop_last or count >= ranks * -(-count // (ranks * batch_size))
    assert (len(set(map(len, shares))) == 1) == can_be_even == (not caught)
    assert can_be_even or batch_size == 1 or count < ranks


def test_uneven_steps_warn_once():
    with as_rank(1, 2), pytest.warns(UserWarning, match="same number of steps") as caught:
        loader = DataLoader(range(5), None, shard=True)
        assert [list(loader), list(loader)] == [[1, 3], [1, 3]]
    assert len(caught) == 1


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"num_workers": 0}])
def test_without_a_group_or_a_seed_it_is_torchs_loader(options, monkeypatch):
    monkeypatch.setattr("tests.loaders.DataLoader", lambda *a, **k: DataLoader(*a, **k, shard=True))
    assert_matches_fork(lambda: Samples(7, draw), shuffle=True, **options)


def test_without_a_group_under_a_launcher_it_warns(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="init_process_group"):
        assert list(sharded(2, 2, False)) == [[0, 1]]


@pytest.mark.parametrize("seed", [None, 1])
def test_ranks_agree_on_a_new_order_for_each_epoch(seed):
    loaders = [sharded(30, 4, seed=seed, num_workers=each, in_order=False) for each in (0, 1, 3)]

    def epochs():
        torch.manual_seed(rank := torch.distributed.get_rank())
        return [list(loaders[rank]) for _ in range(2)]  # built before there was a group

    first, second = map(in_global_order, zip(*on_ranks(3, epochs), strict=True))
    assert first != second and sorted(first) == sorted(second) == list(range(30))


def test_set_epoch_selects_the_epoch():
    loader, other = sharded(9, 3, seed=0), sharded(9, 3, seed=0)
    epochs = [list(loader) for _ in range(3)]
    for epoch in (2, 0):
        other.sampler.set_epoch(epoch)
        assert list(other) == epochs[epoch]
    assert_same(list(pickle.loads(pickle.dumps(DataLoader(range(3), None, shard=True)))), [0, 1, 2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("resumed", [False, True])
def test_set_epoch_undoes_a_peek(resumed):
    with as_rank(0, 2):
        loader, other = (sharded(9, 2, seed=0) for _ in range(2))
        if resumed:
            next(iter(other))
            for each in (loader, other):
                each.load_state_dict(other.state_dict())
        next(iter(loader))
        loader.sampler.set_epoch(0)
        assert [list(loader), list(loader)] == [list(other), list(other)]


def test_a_pass_before_the_process_group_does_not_count():
    loader, other = (sharded(9, 2, seed=0) for _ in range(2))
    list(loader)
    with as_rank(0, 2):
        assert list(loader) == list(other)


@pytest.mark.parametrize("count", range(17, 33))
def test_with_skip_no_batch_is_less_than_half_full(count):
    shares = on_ranks(2, lambda: list(sharded(count, 8, False, on_error="skip")))
    assert in_global_order(shares) == list(range(count))
    assert len(shares[0]) == len(shares[1]) == 2 and min(map(len, sum(shares, []))) >= 4


@pytest.mark.parametrize("before, after", list(itertools.product(["raise", "skip"], repeat=2)))
def test_the_last_step_resumes_however_it_was_cut(before, after):
    def first_step():
        loader = sharded(19, 8, False, on_error=before)
        return next(iter(loader)), loader.state_dict()

    def rest():
        (loader := sharded(19, 8, False, on_error=after)).load_state_dict(state)
        return sum(loader, [])

    (first, state), (second, _) = on_ranks(2, first_step)
    if before == "raise":  # as in a state without the field
        del state["layout"]["spreads"], state["position"]["spreads"]
    assert sum(on_ranks(2, rest), first + second) == list(range(19))


@pytest.mark.filterwarnings("error")
def test_an_epoch_of_one_step_is_no_peek():
    with as_rank(0, 2):
        loader = sharded(4, 2, seed=0)
        assert len({str(next(iter(loader))) for _ in range(4)}) > 1


def test_a_huge_dataset_needs_no_table():
    with as_rank(1023, 1024):
        batch = next(iter(sharded(10**15, 8, seed=0)))
    assert len(set(batch)) == 8 and 10**12 < max(batch) < 10**15


@pytest.mark.parametrize(
    "options, message",
    [
        ({"sampler": DistributedSampler(range(4), 2, 0)}, "leave out sampler="),
        ({"batch_sampler": BatchSampler(range(4), 2, False)}, "leave out batch_sampler="),
        ({"batch_sampler": [[0, 1]]}, "leave out batch_sampler="),
        ({"dataset": Shards([1])}, "map-style"),
        ({"shuffle": True, "generator": torch.Generator()}, "generator="),
        ({"shard": "yes"}, "shard must be"),
    ],
)
def test_contradictions_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(**{"dataset": range(4), "shard": True, **options})


@pytest.mark.parametrize("shard", [False, True])
def test_it_cannot_be_changed_later(shard):
    loader = DataLoader(range(4), shard=shard)
    with pytest.raises(ValueError, match="shard"):
        loader.shard = not shard


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("pictures"))


def jittered():
    return v1.Compose([v1.RandomResizedCrop(16), v1.ColorJitter(0.4), v1.ToTensor()])


@pytest.mark.parametrize("native", [None, False])
@pytest.mark.parametrize(
    "transform", [train_recipe(v1), jittered(), v1.Compose([jittered(), torch.neg])]
)
def test_a_samples_draws_follow_its_place_alone(pictures, transform, native):
    dataset = ImageFolder(pictures, transform, lambda label: label + random.random())

    def make(batch_size, workers=0):
        options = {"num_workers": workers, "native": native, "seed": 1, "shard": True}
        return DataLoader(dataset, batch_size, True, **options)

    def samples(loader, steps=None):
        return [list(zip(*batch, strict=True)) for batch in itertools.islice(loader, steps)]

    expected = in_global_order([samples(make(25))])
    assert_same(in_global_order(on_ranks(3, lambda: samples(make(2, 2)))), expected)
    with as_rank(0, 2):
        samples(first := make(3), 2)
        state = first.state_dict()
    (second := make(5)).load_state_dict(state)
    assert_same(in_global_order([samples(second)]), expected[12:])
    assert not torch.equal(samples(second, 1)[0][0][0], expected[0][0])
