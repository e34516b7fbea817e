"""torchdata's StatefulDataLoader under install()."""

from itertools import islice

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tests.integrations.checks import (
    Installed,
    assert_same_as_forked,
    indices,
    no_processes,
    numbers,
    rows,
    through_a_file,
)
from tests.loaders import Samples, needs_posix
from threadloader import install

stateful = pytest.importorskip("torchdata.stateful_dataloader")
pytestmark = needs_posix


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([i, 0]) for i in range(get_worker_info().id, 12, 2))


class StatefulStream(IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 6:
            self.place += 1
            yield torch.tensor([2 * self.place - 2 + get_worker_info().id, 0])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def make(dataset=numbers, **options):
    shuffle = not isinstance(dataset := dataset(), IterableDataset)
    return stateful.StatefulDataLoader(
        dataset, 3, shuffle, num_workers=2, multiprocessing_context="fork", **options
    )


@pytest.mark.parametrize("persistent", [False, True])
def test_the_batches_are_those_of_its_processes(persistent):
    def build():
        return make(persistent_workers=persistent)

    first, second = assert_same_as_forked(build, lambda: Installed(build()))
    assert indices(first) != indices(second)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [numbers, Stream, StatefulStream])
@pytest.mark.parametrize("delivered", [0, 3, 4, None])
def test_it_resumes_as_it_does_on_processes(persistent, dataset, delivered):
    def run():
        torch.manual_seed(0)
        loader, resumed = (make(dataset, persistent_workers=persistent) for _ in range(2))
        epochs = [indices(loader), indices(islice(loader, delivered))]
        resumed.load_state_dict(through_a_file(loader.state_dict()))
        return [*epochs, indices(resumed), sorted(indices(resumed))]

    with install(), no_processes():
        ours = run()
    assert ours == run()


def test_a_seed_holds_across_a_resume():
    def build():
        return stateful.StatefulDataLoader(numbers(), 3)

    with install(seed=1):
        rows(loader := build()), rows(islice(batches := iter(loader), 1))
        (resumed := build()).load_state_dict(loader.state_dict())
        assert rows(resumed) == rows(batches) != []


def test_a_state_from_its_processes_is_finished_on_them():
    loader, resumed = make(), make()
    rows(islice(batches := iter(loader), 1))
    resumed.load_state_dict(loader.state_dict())
    with install():
        with pytest.warns(UserWarning, match="torchdata's own iterator"):
            assert indices(resumed) == indices(batches)
        with no_processes():
            assert sorted(indices(resumed)) == list(range(12))


def test_the_state_of_a_map_style_dataset_is_kept():
    class Versioned(Samples):
        def state_dict(self):
            return {"version": self.version}

        def load_state_dict(self, state):
            self.version = state["version"]

    def versioned(number):
        return make(lambda: Versioned(6, lambda self, _: self.version, version=number))

    with install(), pytest.warns(UserWarning, match="torchdata's own iterator"):
        next(iter(loader := versioned(1)))
        (resumed := versioned(2)).load_state_dict(loader.state_dict())
        assert [batch.tolist() for batch in resumed] == [[1, 1, 1]]
