"""Both datasets and the odd files, through the loader."""

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageFile

from tests.images.rendering import needs_kernel, orientation_tag, with_scans, with_size
from tests.pictures import assert_same_pixels, encode, eval_recipe, make_folder, picture
from threadloader import DataLoader, fuse, transforms
from threadloader.datasets import MNIST, ImageFolder

pytestmark = needs_kernel

RECIPE = eval_recipe(transforms)
native_or_not = pytest.mark.parametrize("native", [True, False])


def epoch(loader):
    return [torch.cat(column) for column in zip(*loader, strict=True)]


def load(dataset, **options):
    return epoch(DataLoader(dataset, batch_size=7, num_workers=2, **options))


def assert_same_epoch(ours, dataset):
    images, labels = epoch(torch.utils.data.DataLoader(dataset, batch_size=7))
    assert_same_pixels(ours[0], images)
    assert torch.equal(ours[1], labels)


@pytest.mark.parametrize("exif_orientation", [False, True])
def test_real_odd_files_give_what_the_dataset_gives(shared_data, exif_orientation):
    dataset = ImageFolder(shared_data("images"), RECIPE, exif_orientation=exif_orientation)
    good = []
    for index in range(len(dataset)):
        try:
            dataset[index]
            good.append(index)
        except OSError:
            pass
    assert len(dataset) * 0.9 < len(good) < len(dataset)
    ours = load(dataset, native=True, on_error="skip")
    assert_same_epoch(ours, torch.utils.data.Subset(dataset, good))


@native_or_not
def test_edits_and_switches_count_from_the_next_epoch(tmp_path, native):
    picture(60, 40).save(make_folder(tmp_path) / "class0/turned.jpg", exif=orientation_tag(6))
    dataset = ImageFolder(tmp_path, RECIPE)
    loader = DataLoader(dataset, batch_size=7, num_workers=2, native=native)
    assert_same_epoch(epoch(loader), torchvision.datasets.ImageFolder(tmp_path, RECIPE))
    for edit in (
        lambda: dataset.samples.sort(reverse=True),
        lambda: dataset.samples.append((dataset.samples[3][0], 9)),
        lambda: setattr(dataset, "exif_orientation", True),
        lambda: setattr(dataset, "samples", dataset.samples[5:]),
    ):
        edit()
        assert_same_epoch(epoch(loader), dataset)


def test_orientation_asked_of_fuse_is_kept(tmp_path):
    picture(60, 40).save(make_folder(tmp_path) / "class0/turned.jpg", exif=orientation_tag(6))
    ours = load(ImageFolder(tmp_path, fuse(RECIPE, exif_orientation=True)))
    assert_same_epoch(ours, ImageFolder(tmp_path, RECIPE, exif_orientation=True))


@pytest.mark.parametrize("exif_orientation", [False, True])
def test_reduced_decode_reaches_the_kernel(tmp_path, exif_orientation):
    (tmp_path / "large").mkdir()
    picture(40, 30).resize((800, 600)).save(tmp_path / "large/1.jpg", exif=orientation_tag(8))
    recipe = transforms.Compose([transforms.Resize((32, 32)), transforms.PILToTensor()])
    dataset = ImageFolder(tmp_path, recipe, exif_orientation=exif_orientation, reduced_decode=True)
    difference = load(dataset, native=True)[0][0].numpy() - np.asarray(dataset[0][0], int)
    assert 0 < abs(difference).mean() < 2


@native_or_not
@pytest.mark.parametrize(
    "data, kind, reason",
    [
        (encode(picture(50, 50))[:-99], OSError, "truncated"),
        (with_scans(encode(picture(9, 9), progressive=True), 501), OSError, "scans"),
        (with_size(encode(picture(9, 9)), 14_000, 14_000), Image.DecompressionBombError, "pixels"),
    ],
    ids=["cut", "scans", "pixels"],
)
def test_a_refusal_names_the_file_and_its_index(tmp_path, native, data, kind, reason):
    (make_folder(tmp_path) / "class0/bad.jpg").write_bytes(data)
    with pytest.raises(kind, match=reason) as caught:
        load(ImageFolder(tmp_path, RECIPE), native=native)
    assert "bad.jpg" in str(caught.value) and "index 8" in str(caught.value)


@native_or_not
def test_a_cut_file_loads_where_pillow_is_told_to(tmp_path, native, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    (make_folder(tmp_path) / "class0/cut.jpg").write_bytes(encode(picture(50, 50))[:-900])
    ours = load(ImageFolder(tmp_path, RECIPE), native=native)
    assert_same_epoch(ours, torchvision.datasets.ImageFolder(tmp_path, RECIPE))


@native_or_not
def test_mnist(shared_data, native):
    dataset = MNIST(shared_data("mnist"), train=False, transform=transforms.ToTensor())
    dataset.data, dataset.targets = dataset.data[:200], dataset.targets[:200]
    assert_same_epoch(load(dataset, native=native), dataset)
