import io
import itertools
import json
import random
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.loaders import Samples, Shards, assert_same, draw, seed_everything
from tests.order.samplers import ORDERS, Rewinding
from tests.pictures import make_folder, train_recipe
from threadloader import DataLoader, shared


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert file.tell() < 50_000
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(loader, make):
    """A new loader, in a program whose random streams are elsewhere."""
    state = through_a_file(loader.state_dict())
    seed_everything(random.SystemRandom().getrandbits(30))
    loader = make()
    loader.load_state_dict(state)
    return loader


def take(loader, count):
    return list(itertools.islice(loader, count))


workers = st.sampled_from(
    [{}, {"num_workers": 1}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}]
)


@settings(max_examples=250)
@given(
    st.sampled_from(list(ORDERS)),
    st.integers(1, 14),
    st.sampled_from([None, 1, 3]),
    st.lists(st.tuples(st.integers(1, 6), workers), min_size=1, max_size=4),
    workers,
)
def test_with_a_seed_any_chain_of_resumes_equals_one_run(order, count, batch_size, legs, last):
    def make(options):
        return DataLoader(
            Samples(count, draw), batch_size, seed=5, **ORDERS[order](count), **options
        )

    def endless(loader):
        return itertools.chain.from_iterable(itertools.repeat(loader))

    loader, seen = make(legs[0][1]), []
    for (steps, _), (_, options) in itertools.pairwise([*legs, (0, last)]):
        seen += take(endless(loader), steps)
        loader = resumed(loader, lambda options=options: make(options))
    seen += take(endless(loader), 2 * count)
    assert_same(seen, take(endless(make({})), len(seen)))


@settings(max_examples=80)
@given(
    st.sampled_from(list(ORDERS)), st.sampled_from([None, 2]), st.integers(0, 4), workers, workers
)
def test_without_a_seed_the_epoch_goes_on_in_its_order(order, batch_size, steps, before, after):
    def make(options):
        return DataLoader(Samples(11), batch_size, **ORDERS[order](11), **options)

    loader = make(before)
    list(loader)
    batches = iter(loader)
    take(batches, steps)
    following = resumed(loader, lambda: make(after))
    if steps == 0 and not before:
        return  # the sampler has drawn nothing yet, so there is no order to keep
    assert_same(list(following), list(batches))


@pytest.mark.parametrize("exhausted", [False, True])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_at_the_very_end_the_next_epoch_is_whole(exhausted, num_workers):
    def make():
        generator = torch.Generator().manual_seed(0)
        return DataLoader(Samples(6), 3, True, num_workers=num_workers, generator=generator)

    loader, unbroken = make(), make()
    take(loader, 2 + exhausted), list(unbroken)
    assert_same(list(resumed(loader, make)), list(unbroken))


def test_before_the_first_epoch_and_right_after_loading():
    def make():
        return DataLoader(Samples(6), None, True, seed=1)

    assert list(resumed(make(), make)) == list(make())
    take(loader := make(), 2)
    assert list(resumed(resumed(loader, make), make)) == list(make())[2:]


def test_resuming_loads_nothing_that_was_delivered_and_spares_the_programs_streams():
    loaded = shared([])

    def make():
        dataset = Samples(20, lambda _, index: loaded.append(index) or index)
        return DataLoader(dataset, None, True, num_workers=2)

    delivered = take(loader := make(), 13)
    loader, before = resumed(loader, make), torch.get_rng_state()
    loaded.clear()
    rest = list(loader)
    assert sorted(delivered + rest) == list(range(20)) and sorted(loaded) == sorted(rest)
    assert torch.equal(before, torch.get_rng_state())


def test_out_of_order():
    release = shared(threading.Event())

    def make():
        dataset = Samples(12, lambda _, index: index if index or release.wait(20) else None)
        return DataLoader(dataset, None, num_workers=2, in_order=False)

    batches = iter(loader := make())
    early = take(batches, 4)
    loader = resumed(loader, make)
    release.set()
    middle = take(loader, 3)
    assert 0 not in early
    assert sorted(early + middle + list(resumed(loader, make))) == list(range(12))


def test_a_batch_that_raised_comes_again():
    broken = [3]

    def make():
        return DataLoader(Samples(6, lambda _, i: 1 // (i not in broken) * i), None, num_workers=2)

    with pytest.raises(ZeroDivisionError):
        list(loader := make())
    broken.clear()
    assert list(resumed(loader, make)) == [3, 4, 5]


@pytest.mark.parametrize("told_the_epoch", [False, True])
def test_distributed_sampler(told_the_epoch):
    def make():
        return DataLoader(
            Samples(20), None, sampler=DistributedSampler(range(20), 2, 1), num_workers=2
        )

    loader = make()
    loader.sampler.set_epoch(4)
    batches = iter(loader)
    take(batches, 3)
    following = resumed(loader, make)
    if told_the_epoch:
        following.sampler.set_epoch(4)
    assert list(following) == list(batches)
    following = resumed(following, make)
    following.sampler.set_epoch(5), loader.sampler.set_epoch(5)
    assert list(following) == list(loader)


def test_the_first_ranks_state_serves_the_others(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")

    def make(rank):
        monkeypatch.setenv("RANK", str(rank))
        sampler = DistributedSampler(range(20), 2, rank)
        return DataLoader(Samples(20, draw), 2, sampler=sampler, seed=0)

    take(loader := make(0), 3)
    assert_same(list(resumed(loader, lambda: make(1))), list(make(1))[3:])


def test_native_routes(tmp_path):
    photos = ImageFolder(make_folder(tmp_path), train_recipe(v1))
    for dataset, seed in [(photos, 0), (TensorDataset(torch.arange(24)), None)]:
        make = partial(DataLoader, dataset, 5, True, seed=seed)
        batches = iter(loader := make(num_workers=2, native=True))
        take(batches, 2)
        assert_same(list(resumed(loader, make)), list(batches))


class StatefulShards(IterableDataset):
    def __init__(self, sizes, read):
        self.sizes, self.place, self.read = sizes, 0, read

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        while self.place < self.sizes[worker]:
            self.place += 1
            self.read()
            yield draw(self, 100 * worker + self.place)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@settings(max_examples=80)
@given(
    st.booleans(),
    st.lists(st.integers(1, 9), min_size=3, max_size=3),
    st.sampled_from([None, 2, 3]),
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    workers,
)
def test_streams_with_a_seed(stateful, sizes, batch_size, legs, options):
    def make():
        dataset = StatefulShards(sizes, lambda: None) if stateful else Shards(sizes)
        return DataLoader(dataset, batch_size, seed=1, **options)

    def endless(loader):
        return itertools.chain.from_iterable(itertools.repeat(loader))

    loader, seen = make(), []
    for steps in legs:
        seen += take(endless(loader), steps)
        loader = resumed(loader, make)
    seen += take(endless(loader), 30)
    assert_same(seen, take(endless(make()), len(seen)))


@given(workers, st.integers(1, 4))
def test_streams_without_a_seed_are_replayed_in_their_order(options, steps):
    def make():
        return DataLoader(Shards([9, 4, 7]), 2, **options)

    list(loader := make())
    batches = iter(loader)
    take(batches, steps)
    following = resumed(loader, make)
    assert_same([batch[0] for batch in following], [batch[0] for batch in batches])


class Shuffles(IterableDataset):
    def __init__(self, generator):
        self.generator, self.round = generator, 0

    def __iter__(self):
        self.round += 1
        return iter((self.generator or random.Random(self.round)).sample(range(12), 12))


class CountsAtItsEnd(IterableDataset):
    def __init__(self):
        self.stages = [SimpleNamespace(base_seed=3)]

    def __iter__(self):
        yield from random.Random(self.stages[0].base_seed).sample(range(12), 12)
        self.stages[0].base_seed += 100


class CountsOutOfSight(IterableDataset):
    def __init__(self):
        self.seeds = []

    def __iter__(self):
        self.seeds.append(None)
        return iter(random.Random(len(self.seeds)).sample(range(12), 12))


KEEPING_THE_STREAM = [{}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("options", KEEPING_THE_STREAM)
@pytest.mark.parametrize(
    "stream", [lambda: Shuffles(random.Random(0)), lambda: Shuffles(None), CountsAtItsEnd]
)
@pytest.mark.parametrize("legs", [[29], [24, 1, 30], [25, 23], [12, 12, 12]])
def test_a_stream_that_differs_from_pass_to_pass_resumes_in_any_epoch(options, stream, legs):
    def make():
        return DataLoader(stream(), None, **options)

    def endless(loader):
        return itertools.chain.from_iterable(itertools.repeat(loader))

    loader, seen = make(), []
    for steps in [*legs, 40]:
        seen += take(endless(loader), steps)
        loader = resumed(loader, make)
    assert seen == take(endless(make()), len(seen))


@pytest.mark.parametrize("options", KEEPING_THE_STREAM)
def test_an_epoch_that_ran_to_its_end_leaves_the_streams_count(options):
    def make():
        return DataLoader(CountsAtItsEnd(), None, **options)

    list(loader := make()), list(loader)
    assert list(resumed(loader, make)) == list(loader)


def test_a_stream_that_draws_without_a_seed_refuses_another_ranks_state(monkeypatch):
    def make():
        return DataLoader(Shards([8, 8]), 2, num_workers=2)

    monkeypatch.setenv("WORLD_SIZE", "2")
    take(loader := make(), 3)
    state = loader.state_dict()
    assert len(list(resumed(loader, make))) == 5
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match="only with seed="):
        make().load_state_dict(state)
    with pytest.warns(UserWarning, match="starts epoch 0 again"):
        (loader := make()).load_state_dict(state, strict=False)
    assert len(list(loader)) == 8


def test_the_first_ranks_count_of_passes_serves_the_others(monkeypatch):
    def in_second_epoch(rank):
        monkeypatch.setenv("RANK", str(rank))
        list(loader := make())
        take(batches := iter(loader), 5)
        return loader, batches

    def make():
        return DataLoader(Shuffles(None), None, num_workers=1, persistent_workers=True)

    monkeypatch.setenv("WORLD_SIZE", "2")
    (first, _), (_, rest) = in_second_epoch(0), in_second_epoch(1)
    assert list(resumed(first, make)) == list(rest)


@pytest.mark.parametrize("options", KEEPING_THE_STREAM)
def test_a_replay_that_begins_differently_is_refused_or_starts_again(options):
    loader, strict, lenient = (DataLoader(CountsOutOfSight(), None, **options) for _ in range(3))
    whole = list(loader)
    take(loader, 5)
    strict.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="does not begin as it did"):
        iter(strict)
    lenient.load_state_dict(loader.state_dict(), strict=False)
    with pytest.warns(UserWarning, match="starts epoch 1 again"):
        assert sorted(lenient) == sorted(whole)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_with_only_bad_samples_left_the_next_epoch_is_whole(num_workers):
    def make():
        dataset = Samples(5, lambda _, index: index // (index < 3))
        return DataLoader(dataset, None, num_workers=num_workers, on_error="skip")

    take(loader := make(), 3)
    assert list(resumed(loader, make)) == [0, 1, 2]


def test_a_samplers_state_from_before_its_first_batch_may_be_the_last_epochs():
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")

    def make():
        sampler = samplers.StatefulDistributedSampler(range(4), 1, 0)
        return DataLoader(Samples(4, draw), 2, sampler=sampler, seed=0)

    list(loader := make())
    batches = iter(loader)
    assert_same(list(resumed(loader, make)), list(batches))


def test_a_stateful_stream_is_not_replayed():
    reads = shared([])

    def make():
        return DataLoader(StatefulShards([8, 8], lambda: reads.append(1)), 2, num_workers=2)

    take(loader := make(), 5)
    loader = resumed(loader, make)
    reads.clear()
    assert len(list(loader)) == 3 and len(reads) == 6


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"dataset": Samples(9)}, "dataset_length was 8 and is 9"),
        ({"batch_size": None}, "batch_size"),
        ({"shuffle": False}, "sampler"),
        ({"seed": 2}, "seed"),
        ({"drop_last": True}, "drop_last"),
        ({"dataset": Shards([1]), "shuffle": False}, "iterable"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, reason):
    options = {"dataset": Samples(8), "batch_size": 2, "shuffle": True, "seed": 1}
    with pytest.raises(ValueError, match=reason):
        DataLoader(**options | change).load_state_dict(DataLoader(**options).state_dict())


def test_other_refusals():
    loader = DataLoader(Shards([4, 4]), num_workers=2)
    state = loader.state_dict()
    for wrong, reason in [
        ({}, "no version"),
        (state | {"version": 3}, "upgrade"),
        ({"version": 1}, "damaged"),
        (DataLoader(Shards([4])).state_dict(), "num_workers"),
    ]:
        with pytest.raises(ValueError, match=reason):
            loader.load_state_dict(wrong)


def test_an_order_that_cannot_be_drawn_again_is_refused():
    def make():
        return DataLoader(Samples(99), 9, sampler=random.SystemRandom().sample(range(99), 99))

    take(loader := make(), 2)
    with pytest.raises(ValueError, match="order"):
        iter(resumed(loader, make))


def released_loaders():
    """Do not change these: state_v1.pt holds their states as the first release wrote them."""
    return {
        "seeded": DataLoader(Samples(20, lambda _, i: [i, random.random()]), 3, True, seed=7),
        "unseeded": DataLoader(Samples(20), 3, True, num_workers=2),
        "stateful sampler": DataLoader(Samples(20), 3, sampler=Rewinding(20), num_workers=2),
        "replayed stream": DataLoader(Shards([9, 7]), 2, num_workers=2),
        "stateful stream": DataLoader(StatefulShards([9, 7], list), 2, num_workers=2, seed=7),
    }


def as_lists(batches):
    return json.loads(json.dumps(batches, default=torch.Tensor.tolist))


def test_version_1_states_still_resume():
    saved = torch.load(Path(__file__).with_name("state_v1.pt"), weights_only=True)
    for name, loader in released_loaders().items():
        assert saved[name]["state"]["version"] == 1
        loader.load_state_dict(saved[name]["state"])
        assert as_lists(list(loader)) == saved[name]["rest"] != []
