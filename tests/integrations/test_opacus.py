import pickle

import pytest
import torch
from torch.utils import data

import threadloader
from tests.integrations.checks import assert_same_as_forked, no_processes
from tests.loaders import assert_same, forked_loader, run_script

opacus = pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


def dataset():
    return data.TensorDataset(torch.arange(48.0).view(24, 2), torch.arange(24) % 2)


def make_private(loader):
    model = torch.nn.Linear(2, 2)
    return opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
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
    from opacus.utils.batch_memory_manager import BatchMemoryManager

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


def test_a_loader_that_was_built_before_the_import_warns():
    script = """
        import warnings, threadloader
        loader = threadloader.DataLoader([(1, 2)] * 4, num_workers=1)
        from opacus.data_loader import DPDataLoader
        with warnings.catch_warnings(record=True) as said:
            DPDataLoader.from_data_loader(loader)
        print(*(each.message for each in said))
    """
    assert "Import opacus before you build the loader" in run_script(script)
