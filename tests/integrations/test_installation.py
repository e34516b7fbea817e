import os
import pickle

import pytest
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tests.integrations.checks import assert_same_as_forked, indices, no_processes, numbers
from tests.loaders import Samples, forked_loader, run_script
from threadloader import install


def loads_here(loader):
    return set(loader) == {os.getpid()}


def pid_loader():
    return forked_loader(Samples(2, lambda self, i: os.getpid()), batch_size=None, num_workers=1)


class Installed:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        with install():
            yield from self.loader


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
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = stateful.StatefulDataLoader(numbers(), 4, num_workers=1)
    with install(), install(), pytest.warns(UserWarning, match="reach.*StatefulDataLoader") as said:
        assert indices(loader) == list(range(12)) and "_snapshot" in loader.state_dict()
    assert sum("install()" in str(each.message) for each in said) == 1
    recwarn.clear()
    list(loader)
    with install():
        list(stateful.StatefulDataLoader(numbers())), list(pid_loader())
    assert not any("install()" in str(each.message) for each in recwarn)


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
