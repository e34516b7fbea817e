"""A ConcatDataset of very many parts."""

import pytest
from torch.utils.data import ConcatDataset, get_worker_info
from torchvision import datasets
from torchvision import transforms as v1

from tests.loaders import assert_matches_fork
from tests.pictures import make_folder
from threadloader import DataLoader
from threadloader.fetch import catalog

PARTS = 50


@pytest.fixture(scope="module")
def concatenate(tmp_path_factory):
    root = make_folder(tmp_path_factory.mktemp("images"), count=2)

    def part(number):
        steps = [v1.CenterCrop(9), v1.ToTensor(), v1.Normalize([number % 3], [1])]
        return datasets.ImageFolder(root, v1.Compose(steps))

    return lambda: ConcatDataset([part(number) for number in range(PARTS)])


def edit_the_last_part(worker):
    get_worker_info().dataset.datasets[-1].transform.transforms[2].mean = [7 + worker]


@pytest.mark.parametrize("init", [None, edit_the_last_part])
def test_each_part_keeps_its_own_transform(concatenate, init):
    assert_matches_fork(concatenate, 1, batch_size=16, shuffle=True, worker_init_fn=init)


def test_parts_with_equal_transforms_share_a_plan(concatenate):
    assert len({known.plan for known in catalog.Catalog(concatenate()).all_known()}) == 3


def test_a_worker_looks_only_at_the_parts_that_it_loads(concatenate, monkeypatch):
    dataset, recognise, by_workers = concatenate(), catalog.recognise, []

    def counting(part, fidelity):
        by_workers.extend([part] if get_worker_info() and hasattr(part, "samples") else [])
        return recognise(part, fidelity)

    monkeypatch.setattr(catalog, "recognise", counting)
    batches = [iter([0, 1, 99]), [], [2]]
    loader = DataLoader(dataset, batch_sampler=batches, num_workers=2, collate_fn=len)
    assert list(loader) == [3, 0, 1]
    assert len(by_workers) == 3
