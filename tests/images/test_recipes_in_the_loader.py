"""Whole recipes through the loader. Where parameters are fixed, torch's loader is the oracle."""

import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import threadloader
from tests.pictures import assert_same_pixels, make_folder, picture

pytest.importorskip("cv2")

CLASSES = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("photos"), classes=CLASSES)


def dataset_of(folder, T, *steps):
    return ImageFolder(folder, T.Compose([T.CenterCrop(32), *steps, T.PILToTensor()]))


def batches(dataset, workers=2, **options):
    torch.manual_seed(0)
    return list(threadloader.DataLoader(dataset, 8, num_workers=workers, native=True, **options))


def images_of(batches):
    return torch.cat([images for images, _ in batches])


@pytest.mark.parametrize("T", [v1, v2, threadloader.transforms])
def test_fixed_parameters_give_torchs_batches(folder, T):
    jitter = T.RandomApply([T.ColorJitter(contrast=(1.3, 1.3))], p=1)
    dataset = dataset_of(folder, T, jitter, T.RandomRotation((20, 20)), T.Pad(2))
    theirs = list(torch.utils.data.DataLoader(dataset, 8))
    torch.testing.assert_close(batches(dataset), theirs, rtol=0, atol=0)


def test_an_unknown_step_gets_a_pil_image_between_native_ones(folder):
    def mirror(image):
        assert isinstance(image, Image.Image)
        return ImageOps.mirror(image)

    dataset = dataset_of(folder, v1, v1.RandomSolarize(100, p=1), mirror, v1.Grayscale(3))
    loader = threadloader.DataLoader(dataset, 8, num_workers=2)
    assert "RandomSolarize; as written: mirror" in loader.explain()
    assert "native: Grayscale" in loader.explain()
    assert_same_pixels(images_of(loader), images_of(torch.utils.data.DataLoader(dataset, 8)), 0)


@pytest.mark.parametrize("step", [v1.RandAugment(), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)])
def test_draws_differ_between_samples_and_epochs_and_repeat_under_a_seed(tmp_path, step):
    (tmp_path / "same").mkdir()
    for index in range(32):
        picture(40, 40).save(tmp_path / "same" / f"{index}.jpg")
    dataset = dataset_of(tmp_path, v1, step)
    torch.manual_seed(0)
    loader = threadloader.DataLoader(dataset, 8, num_workers=2, native=True)
    first, second = images_of(loader), images_of(loader)
    assert len(first.unique(dim=0)) > 20
    assert not torch.equal(first, second)
    assert torch.equal(first, images_of(batches(dataset)))


@pytest.mark.parametrize("mix", [v2.MixUp(num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])
def test_mixing_in_a_collate_fn(folder, mix):
    def collate(samples):
        plain = torch.utils.data.default_collate(samples)
        return plain, mix(*plain)

    dataset = ImageFolder(folder, v1.Compose([v1.CenterCrop(32), v1.RandAugment(), v1.ToTensor()]))
    changed = 0
    for (images, labels), (mixed, shares) in batches(dataset, collate_fn=collate, shuffle=True):
        others = images.roll(1, 0)
        assert (mixed >= torch.minimum(images, others) - 1e-6).all()
        assert (mixed <= torch.maximum(images, others) + 1e-6).all()
        own_or_next = shares.gather(1, torch.stack([labels, labels.roll(1)], 1))
        assert shares.shape == (8, CLASSES)
        assert (own_or_next.sum(1) > 0.999).all()
        changed += not torch.equal(mixed, images)
    assert changed
