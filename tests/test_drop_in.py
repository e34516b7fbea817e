"""The Python route against torch's forked workers, bit for bit."""

import collections
import contextvars
import dataclasses
import random
import types
from random import choice, gauss
from random import random as imported_early

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.random import randn
from torch.utils.data import (
    ConcatDataset,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.loaders import Samples, Shards, assert_matches_fork, draw, seed_everything
from tests.pictures import make_folder, train_recipe
from threadloader import DataLoader

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    values: list


class EagerSampler:
    """Draws in __iter__ itself, so that an extra or missing call shows."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(np.random.permutation(self.count).tolist())


class LazyBatches:
    """Draws for each batch, between the training loop's own draws."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (random.sample(range(self.count), min(2, self.count)) for _ in range(self.count))


def random_collate(samples):
    return samples, torch.randperm(5), np.random.randint(100), random.getrandbits(9)


def seed_from_torch(worker):
    seed = torch.initial_seed() % 2**32
    np.random.seed(seed)
    random.seed(seed + worker)


@st.composite
def worker_options(draw):
    options = {"num_workers": draw(st.integers(0, 3))}
    if options["num_workers"]:
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        options["persistent_workers"] = draw(st.booleans())
    options["worker_init_fn"] = draw(st.sampled_from([None, seed_from_torch, seed_everything]))
    options["collate_fn"] = draw(st.sampled_from([None, random_collate]))
    options["batch_size"] = draw(st.sampled_from([None, 1, 3, 4]))
    options["drop_last"] = options["batch_size"] is not None and draw(st.booleans())
    return options


ORDERS = {
    "sequential": lambda count: {},
    "shuffle": lambda count: {"shuffle": True},
    "generator": lambda count: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda count: {"sampler": WeightedRandomSampler([1] * count, 7)},
    "eager": lambda count: {"sampler": EagerSampler(count)},
    "lazy": lambda count: {
        "batch_sampler": LazyBatches(count),
        "batch_size": 1,
        "drop_last": False,
    },
}


@settings(max_examples=60)
@given(worker_options(), st.integers(1, 17), st.sampled_from(list(ORDERS)), st.none() | st.just(1))
def test_map_style(options, count, order, stop_after):
    def make():
        return Samples(count, draw), ORDERS[order](count)

    assert_matches_fork(make, epochs=3, stop_after=stop_after, **options)


@settings(max_examples=40)
@given(worker_options(), st.lists(st.integers(0, 9), min_size=3, max_size=3))
def test_streams_with_uneven_shards(options, sizes):
    assert_matches_fork(lambda: Shards(sizes), **options)


def every_kind_of_draw(dataset, index, captured=random.uniform):
    values = torch.ones(4)
    return (
        [imported_early(), gauss(0, 1), choice(range(99)), captured(0, 1), dataset.kept()],
        [randn(), np.random.permutation(5), np.random.ranf(), dataset.hidden.rand()],
        [torch.randn(20), torch.randint(9, (2,)), torch.randperm(6), torch.rand_like(values)],
        [torch.nn.functional.dropout(values), torch.multinomial(values, 2), values.bernoulli()],
        [torch.poisson(values), torch.distributions.Beta(1.0, 2.0).sample(), values.exponential_()],
        [torch.normal(values, 1.0), torch.rand(1, generator=torch.default_generator)],
        [torch.rand(1, generator=dataset.generator), dataset.rng.random(), dataset.own.random()],
    )


def test_every_kind_of_draw():
    assert_matches_fork(
        lambda: Samples(
            8,
            every_kind_of_draw,
            kept=random.random,
            hidden=np.random.mtrand._rand,
            generator=torch.Generator().manual_seed(1),
            rng=np.random.default_rng(2),
            own=random.Random(3),
        )
    )


def aligned_by_seeding(dataset, index):
    seed = np.random.randint(2**31)
    seed_everything(seed)
    image = draw(dataset, index)
    seed_everything(seed)
    state = torch.get_rng_state(), random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.rand(5)
    mask = draw(dataset, index)
    torch.set_rng_state(state[0]), random.setstate(state[1]), np.random.set_state(state[2])
    return image, mask, draw(dataset, index), torch.initial_seed()


def test_seeding_in_getitem():
    assert_matches_fork(lambda: Samples(30, aligned_by_seeding), num_workers=3)


def test_worker_info():
    def describe(dataset, index):
        info = get_worker_info()
        assert info is torch.utils.data.get_worker_info() and "WorkerInfo" in repr(info)
        return (
            info.id,
            info.num_workers,
            info.seed,
            info.dataset is dataset,
            torch.get_num_threads(),
        )

    assert_matches_fork(lambda: Samples(9, describe), num_workers=3)
    assert get_worker_info() is None


@pytest.mark.skipif(not hasattr(torch, "thread_safe_generator"), reason="needs a newer torch")
def test_worker_info_offers_the_threads_generators():
    def describe(dataset, index):
        info = get_worker_info()
        torch.manual_seed(index)
        expected = torch.rand(1, generator=torch.Generator().manual_seed(index))
        assert torch.rand(1, generator=torch.thread_safe_generator()) == expected
        assert isinstance(info.rng.numpy_generator, np.random.Generator)
        assert isinstance(info.rng.random_generator, random.Random)
        return info.worker_method

    assert list(DataLoader(Samples(2, describe), None, num_workers=2)) == ["thread"] * 2


def structures(dataset, index):
    return {
        "numbers": (index, 0.5, True, np.float32(index), np.int8(1)),
        "text": [str(index), b"bytes"],
        "pair": Pair(np.full((2, 3), index), torch.tensor(index, dtype=torch.bfloat16)),
        "ordered": collections.OrderedDict(b=index, a=[index, index]),
        "user": collections.UserDict(key=collections.UserList([index])),
        "image": torch.full((4, 5, 3), index).permute(2, 0, 1),
    }


@pytest.mark.parametrize("batch_size", [None, 3])
def test_structures(batch_size):
    assert_matches_fork(lambda: Samples(5, structures), batch_size=batch_size)


def test_no_batch_is_in_shared_memory():
    for collate_fn in (None, lambda samples: default_collate(samples)):
        dataset = Samples(4, lambda _, index: torch.ones(200_000))
        batches = list(DataLoader(dataset, 2, num_workers=2, collate_fn=collate_fn))
        assert len(batches) == 2 and not any(batch.is_shared() for batch in batches)


class InBulk(Samples):
    def __getitems__(self, indices):
        return [(index, len(indices), random.random()) for index in indices]


@pytest.mark.parametrize(
    "wrap",
    [lambda d: d, lambda d: Subset(d, [5, 1, 3, 0, 2]), lambda d: ConcatDataset([d, Samples(0)])],
)
def test_getitems(wrap):
    assert_matches_fork(lambda: wrap(InBulk(7)), batch_size=3, shuffle=True)


@pytest.mark.parametrize("workers, persistent", [(0, False), (2, False), (3, True)])
@pytest.mark.parametrize(
    "pipe",
    [
        lambda: IterableWrapper(range(23)).shuffle().sharding_filter().map(str),
        lambda: IterableWrapper(range(9)),
        lambda: SequenceWrapper(list(range(9))),
    ],
)
def test_data_pipes(pipe, workers, persistent):
    assert_matches_fork(pipe, epochs=3, num_workers=workers, persistent_workers=persistent)


def test_torchvision_pipeline_with_native_off(tmp_path):
    dataset = ImageFolder(make_folder(tmp_path), train_recipe(v1))
    seed_everything(0)
    ours = list(DataLoader(dataset, 5, shuffle=True, num_workers=2, native=False))
    seed_everything(0)
    theirs = list(torch.utils.data.DataLoader(dataset, 5, shuffle=True, num_workers=2))
    assert all(torch.equal(a[0], b[0]) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("wrap", [Record, lambda values: types.MappingProxyType({"v": values})])
def test_a_reused_scratch_array_does_not_overwrite_kept_batches(wrap):
    def fill(dataset, index):
        dataset.scratch[:] = index
        return wrap([dataset.scratch, torch.from_numpy(dataset.scratch)])

    dataset = Samples(8, fill, scratch=np.zeros(3))
    batches = list(DataLoader(dataset, None, num_workers=2, collate_fn=lambda sample: sample))
    for index, batch in enumerate(batches):
        array, tensor = batch.values if wrap is Record else batch["v"]
        assert array.tolist() == tensor.tolist() == [index] * 3


def test_editing_a_batch_does_not_reach_the_dataset():
    table = torch.zeros(4, 5_000_000 // 4)  # too big to be copied for each worker
    for row in DataLoader(Samples(4, lambda _, index: table[index]), None, num_workers=2):
        row += 1
    assert not table.any()


def test_workers_inherit_grad_mode_and_context_variables():
    variable = contextvars.ContextVar("variable", default=0)
    dataset = Samples(2, lambda *_: [torch.is_grad_enabled(), variable.get()])
    variable.set(5)
    with torch.no_grad():
        assert list(DataLoader(dataset, None, num_workers=2)) == [[False, 5]] * 2


class Holder:
    def __init__(self, values):
        self.values = values


def test_objects_in_a_batch_are_not_the_datasets():
    records = [Holder(np.ones(1)) for _ in range(4)]
    records[0].itself = records[0]
    loader = DataLoader(records, 2, num_workers=2, collate_fn=list, persistent_workers=True)
    for record in (record for _ in range(2) for batch in loader for record in batch):
        assert type(record) is Holder and record.values == 1
        record.values += 1
    first = next(iter(loader))[0]
    assert first.itself is first


def test_stop_iteration_in_collate_fn_ends_one_workers_stream():
    def collate(samples):
        return samples if samples[0][0] >= 100 else next(iter(()))

    assert_matches_fork(lambda: Shards([4, 6]), collate_fn=collate)


def test_code_that_reaches_for_pythons_hidden_generator():
    assert_matches_fork(lambda: Samples(6, lambda *_: random._inst.random()))


def test_a_samplers_state_dict_may_fail():
    class Sampler(list):
        def state_dict(self):
            raise NotImplementedError

        load_state_dict = state_dict

    assert_matches_fork(lambda: Samples(4), sampler=Sampler([3, 1, 2]))
