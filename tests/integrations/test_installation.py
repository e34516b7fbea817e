import os
import pickle

import pytest
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.integrations.checks import (
    Installed,
    assert_same_as_forked,
    indices,
    no_processes,
    numbers,
    rows,
)
from tests.loaders import Samples, assert_same, forked_loader, on_a_thread, run_script
from tests.pictures import eval_recipe, make_folder
from threadloader import DataLoader, install
from threadloader.integrations.takeover import Takeover


def loads_here(loader):
    return all(loader)


def pid_loader():
    return forked_loader(Samples(2, on_a_thread), batch_size=None, num_workers=1)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_the_batches_are_those_of_forked_workers(options):
    def make():
        return forked_loader(numbers(), batch_size=5, shuffle=True, **options)

    assert_same_as_forked(make, lambda: Installed(make()), epochs=3)


def test_it_holds_inside_the_block_alone_and_nests():
    loader = pid_loader()
    with install():
        with pytest.raises(KeyError), install():
            raise KeyError
        assert loads_here(loader)
    assert not loads_here(loader)


def test_a_plain_call_lasts(monkeypatch):
    monkeypatch.setattr(data.DataLoader, "_get_iterator", data.DataLoader._get_iterator)
    monkeypatch.setattr(_BaseDataLoaderIter, "__init__", _BaseDataLoaderIter.__init__)
    install()
    assert loads_here(pid_loader())


def test_it_leaves_nothing_of_ours_on_the_loader():
    loader = data.DataLoader(numbers(), num_workers=2)
    before = pickle.dumps(loader)
    with install():
        assert indices(loader) == list(range(12))
    assert pickle.dumps(loader) == before


def test_persistent_workers_start_again_after_a_failed_start():
    class FailsOnce(data.SequentialSampler):
        calls = 0

        def __iter__(self):
            self.calls += 1
            if self.calls == 1:
                raise KeyError
            return super().__iter__()

    dataset = numbers()
    sampler = FailsOnce(dataset)
    loader = data.DataLoader(dataset, sampler=sampler, num_workers=2, persistent_workers=True)
    with install(), no_processes():
        sampler.calls = 1
        list(loader)
        sampler.calls = 0
        with pytest.raises(KeyError):
            list(loader)
        assert indices(loader) == list(range(12))


def test_a_loader_with_processes_of_its_own_is_named_and_still_works(recwarn):
    class Forking(data.DataLoader):
        def _get_iterator(self):
            return _MultiProcessingDataLoaderIter(self)

    loader = Forking(numbers(), 4, num_workers=1)
    with install(), install(), pytest.warns(UserWarning, match="reach.*Forking") as said:
        assert indices(loader) == list(range(12))
    assert sum("install()" in str(each.message) for each in said) == 1
    recwarn.clear()
    list(loader)
    assert not any("install()" in str(each.message) for each in recwarn)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_seed_gives_the_epochs_of_our_own_loader(options):
    loader, ours = (
        data.DataLoader(numbers(), 4, True, **options),
        DataLoader(numbers(), 4, True, seed=3),
    )
    with install(seed=3):
        assert [rows(loader), rows(loader)] == [rows(ours), rows(ours)]
        if not options:
            assert b"threadloader." not in pickle.dumps(loader)


def test_a_loader_that_is_built_anew_for_each_epoch_does_not_repeat_the_first():
    def epochs():
        with install(seed=3):
            return [str(rows(data.DataLoader(numbers(), 4, True))) for _ in range(3)]

    assert len(set(epochs())) == 3 and epochs() == epochs()


def test_the_cache_lasts_from_epoch_to_epoch(tmp_path):
    dataset = ImageFolder(make_folder(tmp_path), eval_recipe(v1))
    for path, _ in dataset.samples:
        os.utime(path, (0, 0))
    loader = data.DataLoader(dataset, 8, num_workers=2)
    with install(cache="64MB"):
        epochs = [list(loader) for _ in range(2)]
    assert_same(*epochs)
    assert Takeover.of(loader).control.history.counters.cache_hits == len(dataset)


def test_num_workers_replaces_that_of_a_map_style_dataset_alone():
    class Undivided(data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    def workers(_, index):
        return data.get_worker_info().num_workers

    loader = data.DataLoader(Samples(2, workers), None)
    with install(num_workers=3):
        assert list(loader) == [3, 3] and loader.num_workers == 0
        assert list(data.DataLoader(Undivided(), None)) == [0, 1, 2]


@pytest.mark.parametrize(
    "options", [{"shard": True}, {"cache": "lots"}, {"num_workers": -1}, {"sed": 0}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        install(**options)
    assert not loads_here(pid_loader())


def test_ours_may_be_assigned_in_place_of_torchs():
    source = """
        import torch, threadloader

        theirs = torch.utils.data.DataLoader
        torch.utils.data.DataLoader = threadloader.DataLoader
        torch.utils.data.dataloader.DataLoader = threadloader.DataLoader

        class Subclass(theirs):
            pass

        def batches(loader):
            return [batch.tolist() for batch in loader]

        loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1)
        assert loader.multiprocessing_context is None and batches(loader) == [[0, 1], [2, 3]]
        for kind in (theirs, Subclass):
            converted = threadloader.convert(kind(range(4), 2, num_workers=1))
            assert isinstance(converted, threadloader.DataLoader)
            assert batches(converted) == batches(loader)
        assert threadloader.verify(theirs(range(4))).same
        with threadloader.install():
            assert type(iter(theirs(range(4), num_workers=1))) is type(iter(loader))
    """
    run_script(source)
