"""Augmented recipes that are written straight into the batch, with torch's very draws."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from tests.images import recipes
from tests.loaders import assert_matches_fork, seed_everything
from tests.pictures import RESIZE_SLACK, make_folder
from threadloader import DataLoader

pytest.importorskip("cv2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("photos"))


def whole(dataset, **options):
    loader = DataLoader(dataset, 50, **options)
    assert RESIZE_SLACK or "straight into the batch" in loader.explain()
    return torch.cat([images for images, _ in loader])


def one_by_one(dataset):
    return default_collate([dataset[index] for index in range(len(dataset))])[0]


FIXED = [
    lambda T: [T.ColorJitter(hue=(0.1, 0.1)), T.Resize((20, 24)), T.ToTensor()],
    lambda T: [T.Resize(30), T.RandomRotation((9, 9), expand=True), T.CenterCrop(24), T.ToTensor()],
    lambda T: [T.CenterCrop(32), T.RandomApply([T.Pad(2)], 1), T.CenterCrop(35), T.PILToTensor()],
    lambda T: [T.CenterCrop(32), T.RandomSolarize(99, 1), T.ToTensor(), T.RandomErasing(0)],
]


@pytest.mark.parametrize("layout", [None, torch.channels_last])
@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("steps", FIXED)
def test_fixed_parameters_give_torchvisions_pixels(folder, steps, T, layout):
    dataset = ImageFolder(folder, T.Compose(steps(T)))
    ours = whole(dataset, num_workers=2, memory_format=layout)
    assert torch.equal(ours, one_by_one(dataset))


def test_sizes_that_may_vary_go_sample_by_sample(folder):
    for step in (v1.RandomRotation(9, expand=True), v1.RandomApply([v1.Pad(1)])):
        dataset = ImageFolder(folder, v1.Compose([v1.CenterCrop(20), step, v1.ToTensor()]))
        assert "sample by sample" in DataLoader(dataset).explain()
        assert len(list(DataLoader(dataset))) == len(dataset)


RANDOM = {
    "jitter": lambda T: [T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.ToTensor()],
    "rand": lambda T: [T.RandAugment(), T.ToTensor()],
    "auto": lambda T: [T.AutoAugment(), T.ToTensor()],
    "choice": lambda T: [
        T.RandomChoice([T.Grayscale(3), T.RandomAffine(40)], [1, 3]),
        T.ToTensor(),
    ],
    "crop after": lambda T: [T.RandomGrayscale(0.3), T.RandomResizedCrop(8), T.ToTensor()],
    "erasing": lambda T: [T.ToTensor(), T.RandomErasing(0.7, value="random")],
}


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize("name", RANDOM)
def test_random_recipes_give_torchs_batches(folder, name, T):
    dataset = ImageFolder(folder, T.Compose([T.CenterCrop(16), *RANDOM[name](T)]))
    assert RESIZE_SLACK or "straight into the batch" in DataLoader(dataset).explain()
    for workers in (0, 2):
        assert_matches_fork(lambda: dataset, batch_size=5, shuffle=True, num_workers=workers)


def test_a_bad_file_is_skipped_without_touching_its_neighbours(tmp_path):
    for first in ([v1.CenterCrop(16), v1.RandAugment()], [v1.RandAugment(), v1.CenterCrop(16)]):
        dataset = ImageFolder(make_folder(tmp_path), v1.Compose([*first, v1.ToTensor()]))
        expected = whole(dataset, seed=0)
        dataset.samples[4] = (str(tmp_path / "gone.jpg"), 0)
        assert torch.equal(whole(dataset, seed=0, on_error="skip"), expected[np.arange(24) != 4])
        with pytest.raises(FileNotFoundError, match=r"gone.jpg \(index 4\)"):
            whole(dataset)


@settings(max_examples=40)
@given(st.lists(recipes.moves, min_size=1, max_size=2), recipes.resized, recipes.filters)
def test_v2_geometry_on_a_uint8_tensor_is_exact(folder, moves, side, how):
    last = "RandomResizedCrop", {"size": side, "interpolation": how}
    scale = "ToDtype", {"dtype": torch.float32, "scale": True}
    dataset = ImageFolder(folder, recipes.build(v2, [("ToImage", {}), *moves, last, scale]))
    seed_everything(0)
    try:
        expected = one_by_one(dataset)
    except (RuntimeError, ValueError):  # torch refuses some paddings
        return
    seed_everything(0)
    loader = DataLoader(dataset, 50, generator=torch.Generator())
    assert torch.equal(next(iter(loader))[0], expected)


def test_v2s_resize_of_a_tensor_is_the_kernels(folder):
    dataset = ImageFolder(folder, v2.Compose([v2.ToImage(), v2.Resize((20, 24), 3)]))
    assert torch.equal(whole(dataset), one_by_one(dataset))
