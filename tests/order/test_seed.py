import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler, Subset, TensorDataset, default_collate
from torchvision import transforms as v1
from torchvision.datasets import CIFAR10, ImageFolder

from tests.fetch.test_arrays import in_memory
from tests.loaders import Samples, assert_same, draw, seed_everything
from tests.pictures import make_folder, train_recipe
from threadloader import DataLoader


def noisy_collate(samples):
    return default_collate(samples), draw(None, 0)


def with_unknown_step(root):
    return ImageFolder(root, v1.Compose([train_recipe(v1), lambda x: x + np.random.rand()]))


DATASETS = {
    "python": lambda root: Subset(Samples(30, draw), range(24)),
    "own generator": lambda root: Samples(
        24, lambda s, _: s.rng.random(), rng=np.random.default_rng()
    ),
    "images": lambda root: ImageFolder(root, train_recipe(v1), lambda label: torch.rand(1)),
    "unknown step": with_unknown_step,
    "pixels": lambda root: in_memory(CIFAR10, train_recipe(v1)),
    "tensors": lambda root: TensorDataset(torch.arange(24)),
}


def two_epochs(dataset, program_seed=0, **options):
    seed_everything(program_seed)
    loader = DataLoader(dataset, 8, True, **{"seed": 1, **options})
    epochs = [list(loader), list(loader)]
    after = draw(None, 0)
    seed_everything(program_seed)
    assert_same(after, draw(None, 0))  # the program's own streams are left alone
    return epochs


@pytest.mark.parametrize("collate_fn", [None, noisy_collate])
@pytest.mark.parametrize("name", DATASETS)
def test_batches_depend_on_seed_epoch_and_rank_alone(name, collate_fn, tmp_path, monkeypatch):
    def run(*args, **options):
        return two_epochs(DATASETS[name](tmp_path), *args, collate_fn=collate_fn, **options)

    make_folder(tmp_path)
    expected = run()
    assert_same(run(1, num_workers=1, worker_init_fn=seed_everything), expected)
    assert_same(run(2, num_workers=3, persistent_workers=True), expected)
    assert_same(run(3, num_workers=2, isolation="deep"), expected)
    others = [expected[1], run(seed=2)[0]]
    monkeypatch.setenv("RANK", "1")
    for other in [*others, run()[0]]:
        with pytest.raises(AssertionError):
            assert_same(other, expected[0])


def test_no_two_samples_get_the_same_draws():
    loader = DataLoader(Samples(50, draw), 5, seed=0, num_workers=2)
    batches = [*loader, *loader]
    for stream in (1, 2, 3):
        assert len(torch.cat([batch[stream] for batch in batches]).unique(dim=0)) == 100


def test_it_needs_isolation():
    with pytest.raises(ValueError, match="isolation"):
        DataLoader(Samples(1), seed=0, isolation="none")


@pytest.mark.parametrize("name", ["rank", "data_parallel_rank"])
def test_the_samplers_rank_decides_the_draws(name, monkeypatch):
    def draws(global_rank, rank):
        monkeypatch.setenv("RANK", str(global_rank))
        setattr(sampler := RandomSampler(range(4)), name, rank)
        return str(list(DataLoader(Samples(4, draw), 4, sampler=sampler, seed=0)))

    assert draws(0, 0) == draws(1, 0) != draws(1, 1)
