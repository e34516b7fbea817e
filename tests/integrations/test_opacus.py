import pickle
from contextlib import nullcontext
from itertools import islice

import pytest
import torch
from torch.utils import data

import threadloader
from tests.integrations.checks import assert_same_as_forked, no_processes
from tests.loaders import Samples, assert_same, forked_loader, run_script

opacus = pytest.importorskip("opacus")

from opacus.utils.batch_memory_manager import BatchMemoryManager  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


def dataset():
    return data.TensorDataset(torch.arange(48.0).view(24, 2), torch.arange(24) % 2)


def make_private(loader, **options):
    model = torch.nn.Linear(2, 2)
    return opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        **options,
    )


def test_poisson_batches_come_from_threads_and_some_are_empty():
    def private(kind):
        return make_private(kind(dataset(), batch_size=1, num_workers=2))[2]

    ours, theirs = (lambda: private(threadloader.DataLoader)), (lambda: private(forked_loader))
    first, _ = assert_same_as_forked(theirs, ours)
    assert {0, 1, 2} <= {len(labels) for _, labels in first}


def test_the_private_loader_keeps_opacuss_class_and_our_options():
    loader = make_private(threadloader.DataLoader(dataset(), 4, num_workers=2, seed=5))[2]
    twin = pickle.loads(pickle.dumps(loader))
    assert isinstance(twin, opacus.data_loader.DPDataLoader) and twin.sample_rate == 1 / 6
    assert_same(list(loader), list(twin))  # which only seed= makes equal


def test_training_with_split_batches_ends_with_the_same_weights():
    def train(kind):
        torch.manual_seed(0)
        model, optimizer, loader = make_private(kind(dataset(), batch_size=8, num_workers=2))
        manager = BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=3, optimizer=optimizer
        )
        with manager as batches:
            for inputs, labels in batches:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
        return [each.detach() for each in model.parameters()]

    with no_processes():
        ours = train(threadloader.DataLoader)
    assert_same(ours, train(forked_loader))


def test_a_loader_that_was_built_before_the_import_stays_on_threads():
    script = """
        import threadloader
        loader = threadloader.DataLoader([(1, 2)] * 4, num_workers=1)
        from opacus.data_loader import DPDataLoader
        print(isinstance(DPDataLoader.from_data_loader(loader), threadloader.DataLoader))
    """
    assert run_script(script).strip() == "True"


class SplitRun:
    """Logical batches of 6 samples in order, as physical ones of 2."""

    def __init__(self, broken=(), kind=threadloader.DataLoader, shuffle=False, **options):
        def load(_, index):
            return torch.ones(2) * (1 // (index not in broken)), index

        loader = kind(Samples(18, load), 6, shuffle, **options)
        self.model, self.optimizer, self.loader = make_private(loader, poisson_sampling=False)

    def split(self):
        return BatchMemoryManager(
            data_loader=self.loader, max_physical_batch_size=2, optimizer=self.optimizer
        ).__enter__()

    def steps(self, batches):
        """Trains, and returns the last sample before each change of the weights."""
        lasts = []
        for inputs, indices in batches:
            before = next(self.model.parameters()).clone()
            self.optimizer.zero_grad()
            self.model(inputs).mean().backward()
            self.optimizer.step()
            if not torch.equal(before, next(self.model.parameters())):
                lasts.append(int(indices[-1]))
        return lasts


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("delivered", [1, 3, 4])
def test_a_resumed_run_steps_at_the_end_of_each_logical_batch(workers, delivered):
    first, second = SplitRun(num_workers=workers), SplitRun(num_workers=workers)
    batches, resumed = first.split(), second.split()
    steps = first.steps(islice(batches, delivered))
    resumed.load_state_dict(batches.state_dict())
    assert steps + second.steps(resumed) == [5, 11, 17]
    assert first.steps(batches) == [5, 11, 17]  # after a loop that was broken off


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "broken, steps",
    [({0, 1}, [5, 11, 17]), ({4, 5, 6, 7, 16, 17}, [3, 11, 15]), (range(6, 12), [5, 17])],
)
def test_a_dropped_batch_moves_no_step_to_another_logical_batch(installed, workers, broken, steps):
    options = {"kind": data.DataLoader} if installed else {"on_error": "skip"}
    run = SplitRun(broken, num_workers=workers, **options)
    with threadloader.install(on_error="skip") if installed else nullcontext():
        assert run.steps(run.split()) == steps


def test_a_manager_for_each_epoch_goes_on_counting_epochs():
    def order(batches):
        return [index for _, indices in batches for index in indices.tolist()]

    run, plain = SplitRun(shuffle=True, seed=1), SplitRun(shuffle=True, seed=1).loader
    epochs = [order(run.split()), order(run.split())]
    assert epochs == [order(plain), order(plain)] and epochs[0] != epochs[1]
