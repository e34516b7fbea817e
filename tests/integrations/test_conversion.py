import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, pairwise

import pytest
from torch.utils import data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from tests.integrations.checks import assert_same_as_forked, indices, no_processes, numbers, rows
from tests.loaders import Samples, forked_loader, needs_posix
from threadloader import DataLoader, convert


class Doubling(data.DataLoader):
    def __init__(self, count, **options):
        super().__init__(numbers(count), batch_size=3, num_workers=2, **options)

    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class WithOwnSeed(Doubling):
    def __init__(self, count, **options):
        super().__init__(count, **options)
        self.seed, self.device = 5, "a name of its own"


class Filtered:
    def __init__(self, iterator):
        self.iterator = iterator

    def _reset(self, loader, first_iter=False):
        self.iterator._reset(loader, first_iter)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.iterator) + 1


class Filtering(data.DataLoader):
    """As torch_geometric's neighbour loaders do."""

    def __init__(self, count, **options):
        data.DataLoader.__init__(self, numbers(count), batch_size=3, num_workers=2, **options)

    def _get_iterator(self):
        return Filtered(super()._get_iterator())


class Pair:
    def __init__(self, first, second):
        self.loaders, self.itself = {"first": first, "others": [second]}, self

    def __iter__(self):
        return zip(self.loaders["first"], *self.loaders["others"], strict=True)


def test_a_plain_loader_becomes_ours_with_the_same_batches():
    def make():
        return forked_loader(numbers(), batch_size=5, shuffle=True, num_workers=2)

    for epoch in assert_same_as_forked(make, lambda: convert(make())):
        assert sorted(indices(epoch)) == list(range(12))
    assert type(convert(make())) is DataLoader


def test_the_original_keeps_its_processes():
    pids = Samples(2, lambda self, index: os.getpid())
    original = forked_loader(pids, batch_size=None, num_workers=1, persistent_workers=True)
    before = list(original)
    assert not set(convert(original)) & set(before)
    assert list(original) == before != [os.getpid()] * 2


@needs_posix
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Doubling, WithOwnSeed, Filtering])
def test_a_subclass_keeps_its_behaviour(kind, persistent):
    def make():
        return kind(9, shuffle=True, persistent_workers=persistent, multiprocessing_context="fork")

    assert_same_as_forked(make, lambda: convert(make()))
    assert isinstance(convert(make()), kind)


def test_a_subclass_gains_our_methods():
    loader, resumed = convert(Doubling(9)), convert(Doubling(9))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == [2 * index for index in range(3, 9)]


@pytest.mark.parametrize("kind", [Doubling, WithOwnSeed, Filtering])
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda loader: pickle.loads(pickle.dumps(loader)),
        lambda loader: type(loader)(9),
    ],
    ids=["copy", "deepcopy", "pickle", "constructor"],
)
def test_a_duplicate_stays_on_threads(kind, duplicate):
    loader = convert(kind(9))
    with no_processes():
        expected = indices(loader)
        assert indices(duplicate(loader)) == expected


def test_a_wrapper_is_copied_around_its_loaders():
    pair = Pair(Doubling(6), data.DataLoader(numbers(2), num_workers=1))
    with no_processes():
        firsts, seconds = zip(*convert(pair), strict=True)
    assert (indices(firsts), indices(seconds)) == ([0, 2, 4, 6, 8, 10], [0, 1])
    assert type(pair.loaders["others"][0]) is data.DataLoader


def test_a_loader_of_ours_is_returned_as_it_is():
    loader = DataLoader(numbers(), seed=1)
    assert convert(loader) is loader


def test_torchdatas_loader_becomes_ours_and_resumes():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def make():
        return convert(stateful(numbers(), batch_size=4, shuffle=True, num_workers=2))

    loader, resumed = make(), make()
    with no_processes():
        batches = iter(loader)
        first = rows([next(batches)])
        resumed.load_state_dict(loader.state_dict())
        rest = indices(resumed)
        assert rest == indices(batches)
    assert sorted([index for index, _ in first] + rest) == list(range(12))

    restored = stateful(numbers())
    restored.load_state_dict(stateful(numbers()).state_dict())
    with pytest.raises(ValueError, match="a state of torchdata's"):
        convert(restored)


@pytest.mark.parametrize("value", [None, [1, 2], numbers(), iter(())])
def test_anything_else_is_refused(value):
    with pytest.raises(TypeError, match="loader must be a torch DataLoader"):
        convert(value)


def test_a_subclass_that_starts_its_own_processes_is_refused():
    class Forking(data.DataLoader):
        def _get_iterator(self):
            return _MultiProcessingDataLoaderIter(self)

    with pytest.raises(TypeError, match="Forking._get_iterator"):
        convert(Forking(numbers(), num_workers=1))


class OneAhead(data.DataLoader):
    def __iter__(self):
        return (batch for batch, _ in pairwise(chain(super().__iter__(), [None])))


class InTheBackground(data.DataLoader):
    def __iter__(self):
        with ThreadPoolExecutor(1) as thread:
            return iter(thread.submit(list, super().__iter__()).result())


class LeavingOneOut(data.DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() if batch[0, 0] != 3)


@pytest.mark.parametrize("kind", [OneAhead, InTheBackground])
@pytest.mark.parametrize("delivered", [1, 3])
def test_a_state_is_refused_if_the_subclass_had_read_ahead(kind, delivered):
    loader, resumed = (convert(kind(numbers(), 3)) for _ in range(2))
    rows(islice(batches := iter(loader), delivered))
    with pytest.raises(ValueError, match="read ahead"):
        resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="starts epoch 0 again"):
        resumed.load_state_dict(loader.state_dict(), strict=False)
    assert indices(resumed) == list(range(12))
    rows(batches)
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == list(range(12))


def test_a_subclass_that_leaves_batches_out_resumes():
    loader, resumed = (convert(LeavingOneOut(numbers(), 3)) for _ in range(2))
    assert indices(islice(loader, 2)) == [0, 1, 2, 6, 7, 8]
    resumed.load_state_dict(loader.state_dict())
    assert indices(resumed) == [9, 10, 11]
