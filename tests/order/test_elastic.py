"""Resuming with other ranks or another batch size, and where that cannot be exact."""

import random
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler

from tests.loaders import Samples, Shards, as_rank, on_ranks, seed_everything
from tests.order.samplers import ORDERS
from tests.order.test_resume import as_lists, released_loaders, resumed, take, through_a_file
from tests.order.test_sharding import in_global_order, sharded
from threadloader import DataLoader, shared

pytestmark = pytest.mark.filterwarnings("ignore:shard=True cannot give", "error:.*resume")

# Ranks, batch size, workers and steps.
LEG = st.tuples(st.integers(1, 4), st.integers(1, 5), st.sampled_from([0, 2]), st.integers(0, 3))


def run_legs(make, legs):
    """Each leg resumes from the first rank's state, and the last one ends the epoch.

    Returns the batches of each leg and rank, and the last state.
    """
    state, seen = None, []

    def leg(ranks, batch_size, workers, steps):
        seed_everything(random.SystemRandom().getrandbits(30))
        loader = make(ranks, batch_size, workers)
        if state:
            loader.load_state_dict(state)
        batches = take(loader, steps)
        return batches, through_a_file(loader.state_dict()), len(loader)

    for each in [*legs[:-1], (*legs[-1][:3], None)]:
        results = on_ranks(each[0], lambda each=each: leg(*each))
        seen.append([batches for batches, _, _ in results])
        _, state, length = results[0]
        if state["position"]["delivered"] == length:
            return seen, state
    raise AssertionError("the last batch must have the number that it has in a whole epoch")


@settings(max_examples=40)
@given(st.integers(1, 70), st.lists(LEG, min_size=2, max_size=5), st.sampled_from([None, 4]))
def test_shards_go_on_in_the_global_order(count, legs, seed):
    seen, state = run_legs(lambda _, b, w: sharded(count, b, num_workers=w, seed=seed), legs)
    order = [index for leg in seen for index in in_global_order(leg)]
    assert sorted(order) == list(range(count))
    if seed:
        unbroken, following = sharded(count, 3, seed=seed), sharded(count, 3, seed=seed)
        following.load_state_dict(state)
        assert order == sum(unbroken, []) and list(following) == list(unbroken)


@pytest.mark.parametrize("saved_on", [1, 2])
def test_a_state_may_be_saved_and_loaded_outside_the_process_group(saved_on):
    with as_rank(0, saved_on):
        take(loader := sharded(20, 2, False), 2)
    state = loader.state_dict()
    loaders = [sharded(20, 2, False) for _ in range(3)]
    for each in loaders:
        each.load_state_dict(state)
    rest = on_ranks(3, lambda: list(loaders[torch.distributed.get_rank()]))
    assert in_global_order(rest) == list(range(4 * saved_on, 20))
    assert loaders[0].state_dict()["position"]["delivered"] == 4


def test_a_distributed_samplers_ranks_need_no_process_group():
    def make(rank):
        return DataLoader(range(8), None, sampler=DistributedSampler(range(8), 2, rank, False))

    take(loader := make(0), 2)
    assert list(resumed(loader, lambda: make(1))) == [5, 7]


def with_sampler(count, drop_last=False, plain_alone=False):
    def make(ranks, batch_size, workers):
        options = {"shuffle": True}
        if ranks > 1 or not plain_alone:
            options = {"sampler": DistributedSampler(range(count), seed=2, drop_last=drop_last)}
        return DataLoader(range(count), batch_size, num_workers=workers, collate_fn=list, **options)

    return make


@settings(max_examples=40)
@given(st.integers(1, 70), st.lists(LEG, min_size=2, max_size=5), st.booleans())
def test_a_distributed_sampler_repeats_only_its_padding(count, legs, plain_alone):
    seen, _ = run_legs(with_sampler(count, plain_alone=plain_alone), legs)
    indices = [index for leg in seen for index in in_global_order(leg)]
    assert set(indices) == set(range(count)) and len(indices) < count + len(seen[-1])
    assert all(len({tuple(map(len, rank)) for rank in leg}) == 1 for leg in seen)


def test_a_distributed_sampler_that_drops_repeats_nothing():
    seen, _ = run_legs(with_sampler(41, drop_last=True), [(2, 3, 0, 2), (3, 2, 2, 0)])
    counts = Counter(index for leg in seen for index in in_global_order(leg))
    assert (len(counts), max(counts.values())) == (12 + 27, 1)


def test_a_distributed_samplers_epoch_is_that_of_the_state():
    loader = with_sampler(20)
    with as_rank(0, 2):
        (first := loader(2, 2, 0)).sampler.set_epoch(7)
        take(first, 3)
        state = first.state_dict()
    with as_rank(0, 1):
        (second := loader(1, 5, 0)).load_state_dict(state)
        (whole := loader(1, 5, 0)).sampler.set_epoch(7)
        assert sum(second, []) == sum(whole, [])[12:]


@settings(max_examples=80)
@given(st.sampled_from(list(ORDERS)), st.integers(1, 25), st.lists(LEG, min_size=2, max_size=5))
def test_any_sampler_goes_on_with_another_batch_size(order, count, legs):
    def make(batch_size, workers=0):
        options = {"num_workers": workers, "collate_fn": list, "seed": 5, **ORDERS[order](count)}
        return DataLoader(Samples(count), batch_size, **options)

    def endless(loader):
        while True:
            yield from loader

    loader, seen = make(2), []
    for _, batch_size, workers, steps in legs:
        loader = resumed(loader, lambda b=batch_size, w=workers: make(b, w))
        seen += sum(take(endless(loader), steps * 2), [])
    assert seen == sum(take(endless(make(1)), len(seen)), [])


def test_a_batch_sampler_and_a_ranks_own_sampler_take_another_size():
    def make(size):
        return DataLoader(range(20), batch_sampler=BatchSampler(range(1, 20, 2), size, False))

    with as_rank(1, 2):
        take(loader := make(3), 2)
        assert as_lists(list(resumed(loader, lambda: make(2)))) == [[13, 15], [17, 19]]


def test_gaps_from_out_of_order_batches_survive_two_changes():
    release = shared(threading.Event())

    def make(size):
        dataset = Samples(40, lambda _, index: index if index or release.wait(20) else None)
        return DataLoader(dataset, size, num_workers=2, in_order=False, collate_fn=list)

    batches = iter(loader := make(3))
    seen = take(batches, 3)
    batches = iter(loader := resumed(loader, lambda: make(2)))
    seen += take(batches, 3)
    loader = resumed(loader, lambda: make(5))
    release.set()
    assert 0 not in sum(seen, []) and sorted(sum([*seen, *loader], [])) == list(range(40))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "change",
    [
        {"dataset": range(9)},
        {"dataset": Shards([3, 3]), "shuffle": False},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": None},
        {"seed": 2},
        {"shard": True},
    ],
)
def test_what_cannot_be_exact_is_refused_unless_lenient_or_at_an_epochs_end(change, workers):
    options = {"dataset": range(8), "batch_size": 2, "shuffle": True, "seed": 1}
    options["num_workers"] = workers
    fresh, loader = DataLoader(**options | change), DataLoader(**options)
    epochs = [as_lists(list(fresh)) for _ in range(3)]
    list(loader)
    take(batches := iter(loader), 3)
    with pytest.raises(ValueError, match="strict=False"):
        fresh.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="starts epoch 1 again"):
        fresh.load_state_dict(loader.state_dict(), strict=False)
    assert as_lists(list(fresh)) == epochs[1]
    next(batches)
    fresh.load_state_dict(loader.state_dict())
    assert as_lists(list(fresh)) == epochs[2]


def test_a_streams_end_loads_with_other_workers():
    list(loader := DataLoader(Shards([4, 4]), 2, num_workers=2, seed=0))
    assert len(list(resumed(loader, lambda: DataLoader(Shards([6]), 3, seed=0)))) == 2


@pytest.mark.parametrize("batch_size", [9, 4])
def test_an_order_that_turns_out_different_starts_again_if_lenient(batch_size):
    def make(size):
        return DataLoader(range(99), size, sampler=random.SystemRandom().sample(range(99), 99))

    take(loader := make(9), 2)
    with pytest.raises(ValueError, match="order(.|\n)*strict=False"):
        iter(resumed(loader, lambda: make(batch_size)))
    (following := make(batch_size)).load_state_dict(loader.state_dict(), strict=False)
    with pytest.warns(UserWarning, match="starts epoch 0 again"):
        assert torch.cat(list(following)).tolist() == following.sampler


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_has_shrunk_starts_again_if_lenient(workers):
    take(loader := DataLoader(Shards([20]), 2, num_workers=workers), 5)
    shorter = DataLoader(Shards([4]), 2, num_workers=workers)
    shorter.load_state_dict(loader.state_dict(), strict=False)
    with pytest.warns(UserWarning, match="ends before the saved position"):
        assert len(list(shorter)) == 2


def test_a_foreign_state_is_ignored_if_lenient():
    loader = DataLoader(range(2), None)
    with pytest.warns(UserWarning, match="no version"):
        loader.load_state_dict({"_num_yielded": 1}, strict=False)
    assert list(loader) == [0, 1]


def test_out_of_order_ranks_need_their_own_states():
    def make():
        return DataLoader(range(9), 1, False, DistributedSampler(range(9)), None, 2, in_order=False)

    with as_rank(0, 2):
        take(loader := make(), 2)
        state = loader.state_dict()
        assert len(list(resumed(loader, make))) == 3
    with as_rank(1, 2), pytest.raises(ValueError, match="in_order"):
        make().load_state_dict(state)


def test_a_version_1_state_becomes_elastic_once_it_is_saved_again():
    saved = torch.load(Path(__file__).with_name("state_v1.pt"), weights_only=True)["unseeded"]
    (loader := released_loaders()["unseeded"]).load_state_dict(saved["state"])
    other = resumed(loader, lambda: DataLoader(Samples(20), 5, True))
    assert sum(as_lists(list(other)), []) == sum(saved["rest"], [])


def version_2_loaders():
    """Do not change these: state_v2.pt holds states that they must go on from, as rank 1 of 2."""
    return {
        "shard": sharded(40, 3, seed=7),
        "shard, unseeded": sharded(40, 3),
        "shard, long": sharded(10**8, 3, seed=7),
        "distributed": with_sampler(40)(2, 3, 2),
    }


def test_version_2_states_still_resume():
    saved = torch.load(Path(__file__).with_name("state_v2.pt"), weights_only=True)
    with as_rank(1, 2):
        for name, loader in version_2_loaders().items():
            assert saved[name]["state"]["version"] == 2
            loader.load_state_dict(saved[name]["state"])
            assert take(loader, 4) == saved[name]["next"] != []
