import numpy as np
import pytest
from torch.utils.data import get_worker_info

from tests.integrations.checks import assert_same_as_forked, no_processes
from tests.loaders import Samples, forked_loader
from tests.pictures import picture
from threadloader import DataLoader

A = pytest.importorskip("albumentations")

IMAGE = np.array(picture(64, 64))


def augmented(seed=None):
    """One picture over and over, so that equal draws show as equal samples."""
    steps = [A.RandomCrop(16, 16), A.RandomBrightnessContrast(p=1), A.GaussNoise(p=0.5)]
    return Samples(
        12,
        lambda self, index: (index, self.transform(image=IMAGE)["image"]),
        transform=A.Compose(steps, seed=seed),
    )


def distinct(batches):
    return len({image.numpy().tobytes() for _, images in batches for image in images})


def reseed(worker):
    info = get_worker_info()
    info.dataset.transform.set_random_seed(info.seed % 2**32)


@pytest.mark.parametrize("worker_init_fn", [None, reseed])
def test_the_augmentations_are_those_of_forked_workers(worker_init_fn):
    def make(kind):
        return lambda: kind(augmented(seed=5), 2, num_workers=2, worker_init_fn=worker_init_fn)

    first, second = assert_same_as_forked(make(forked_loader), make(DataLoader))
    assert [int(index) for batch, _ in first for index in batch] == list(range(12))
    if worker_init_fn:
        assert distinct(first + second) == 24


def test_unseeded_workers_repeat_no_more_than_forked_ones():
    def count(kind):
        loader = kind(augmented(), 2, num_workers=2)
        return distinct([*loader, *loader])

    assert count(DataLoader) >= count(forked_loader)


def test_with_a_seed_nothing_repeats_and_the_workers_do_not_matter():
    def run(workers):
        loader = DataLoader(augmented(), 2, num_workers=workers, seed=1)
        return [*loader, *loader]

    with no_processes():
        batches = run(2)
        assert distinct(batches) == distinct(batches + run(0) + run(3)) == 24
