"""Hugging Face datasets."""

import inspect
from itertools import islice

import pytest
import torch

from tests.integrations.checks import assert_same_as_forked, no_processes, through_a_file
from tests.loaders import forked_loader
from threadloader import DataLoader, shared

datasets = pytest.importorskip("datasets")

COUNT = 24


def table():
    return datasets.Dataset.from_dict({"id": list(range(COUNT))})


def stream():
    return table().to_iterable_dataset(num_shards=4)


def with_shuffled_shards(shards=4):
    """With a larger buffer it would resume by replay, and not through its state."""
    parameters = inspect.signature(datasets.IterableDataset.shuffle).parameters
    # Nor can it load a state of interleaved shards in a worker, with any loader.
    one_by_one = dict.fromkeys({"max_buffer_input_shards"} & parameters.keys(), 1)
    return table().to_iterable_dataset(shards).shuffle(seed=1, buffer_size=1, **one_by_one)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def add_noise(columns):
    return columns | {"noise": torch.rand(len(columns["id"]))}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("make", "shuffle"),
    [
        (lambda: table().with_transform(add_noise), True),
        (lambda: table().with_format("torch"), True),
        (lambda: stream().shuffle(seed=1, buffer_size=4).map(add_noise, batched=True), False),
    ],
    ids=["transformed", "formatted", "streaming"],
)
def test_the_batches_are_those_of_forked_workers(make, shuffle, persistent):
    def build(kind):
        return lambda: kind(make(), 5, shuffle, num_workers=2, persistent_workers=persistent)

    for epoch in assert_same_as_forked(build(forked_loader), build(DataLoader)):
        assert sorted(ids(epoch)) == list(range(COUNT))


def test_set_epoch_reaches_persistent_workers():
    def orders(kind):
        dataset = stream().shuffle(seed=1, buffer_size=4)
        loader = kind(dataset, 4, num_workers=2, persistent_workers=True)
        return [dataset.set_epoch(epoch) or ids(loader) for epoch in range(2)]

    ours = orders(DataLoader)
    assert ours == orders(forked_loader)
    assert ours[0] != ours[1]


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("options", WORKERS, ids=["inline", "workers", "persistent"])
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("batch_size", [4, 5])
@pytest.mark.parametrize("stop", ["first batch", "last batch", "exhausted", "second epoch"])
def test_a_stream_resumes(options, sets_epoch, batch_size, stop):
    def make():
        return DataLoader(with_shuffled_shards(), batch_size, **options)

    def epoch_of(loader, epoch, batches=None):
        if sets_epoch:
            loader.dataset.set_epoch(epoch)
        return ids(islice(loader, batches))

    reference, loader, resumed = make(), make(), make()
    length = len(list(make()))
    done, batches = {
        "first batch": (0, 1),
        "last batch": (0, length),
        "exhausted": (0, None),
        "second epoch": (1, 3),
    }[stop]
    with no_processes():
        expected = [number for epoch in range(3) for number in epoch_of(reference, epoch)]
        seen = (epoch_of(loader, 0) if done else []) + epoch_of(loader, done, batches)
        resumed.load_state_dict(through_a_file(loader.state_dict()))
        for epoch in range(len(seen) // COUNT, 3):
            seen += epoch_of(resumed, epoch)
    assert seen == expected
    assert sorted(seen) == sorted(3 * list(range(COUNT)))


def test_a_stream_resumes_through_its_own_state_and_not_by_replay():
    mapped = shared([])

    def make():
        dataset = stream().map(lambda row: mapped.append(row["id"]) or row)
        return DataLoader(dataset, 2, num_workers=2)

    loader, resumed = make(), make()
    seen = ids(islice(loader, 8))
    resumed.load_state_dict(loader.state_dict())
    loader.close()
    mapped.clear()
    rest = ids(resumed)
    assert sorted(seen + rest) == list(range(COUNT))
    assert sorted(mapped) == sorted(rest)


class Holder(torch.utils.data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


@pytest.mark.parametrize("options", WORKERS, ids=["inline", "workers", "persistent"])
@pytest.mark.parametrize("wrap", [Holder, lambda dataset: dataset], ids=["held", "bare"])
@pytest.mark.parametrize("batches", [2, 6], ids=["inside", "at the end"])
def test_the_saved_epoch_is_finished_whatever_set_epoch_says(options, wrap, batches):
    """With three shards, one worker has long ended when the other gives its last batch."""
    old, new = with_shuffled_shards(3), with_shuffled_shards(3)
    loader, resumed = DataLoader(wrap(old), 4, **options), DataLoader(wrap(new), 4, **options)
    old.set_epoch(1)
    seen = ids(islice(loader, batches))
    resumed.load_state_dict(loader.state_dict())
    expected = ids(loader)[len(seen) :]
    for dataset in (old, new):
        dataset.set_epoch(2)
    if expected:
        assert ids(resumed) == expected
    assert ids(resumed) == ids(loader)


@pytest.mark.parametrize("options", WORKERS, ids=["inline", "workers", "persistent"])
@pytest.mark.parametrize("wrap", [Holder, lambda dataset: dataset], ids=["held", "bare"])
@pytest.mark.parametrize("batches", [1, 3])
def test_what_a_shuffle_buffer_held_is_not_lost(options, wrap, batches):
    old, new = (stream().shuffle(seed=1, buffer_size=5) for _ in range(2))
    loader, resumed = DataLoader(wrap(old), 4, **options), DataLoader(wrap(new), 4, **options)
    old.set_epoch(1)
    seen = ids(islice(loader, batches))
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert seen + ids(resumed) == ids(loader)
    for dataset in (old, new):
        dataset.set_epoch(2)
    assert ids(resumed) == ids(loader)
