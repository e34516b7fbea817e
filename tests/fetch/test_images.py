import gc
import os
import re
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, UnidentifiedImageError
from torch.utils.data import ConcatDataset, Subset, default_collate, get_worker_info
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import threadloader
from tests.images import recipes
from tests.loaders import (
    ON_OPENING_A_FOLDER,
    Samples,
    assert_same,
    forked_loader,
    needs_posix,
    seed_everything,
)
from tests.pictures import RESIZE_SLACK, eval_recipe, make_folder, train_recipe
from threadloader import DataLoader, shared


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("images"), count=40)


def assert_like_torch(dataset, *args, ours=None, **options):
    seed_everything(3)
    loader = DataLoader(dataset, *args, **options, **{"native": True, **(ours or {})})
    mine = [*loader, *loader]
    seed_everything(3)
    loader = forked_loader(dataset, *args, **options)
    assert_same(mine, [*loader, *loader])
    return mine


@settings(max_examples=25)
@given(
    st.sampled_from([v1, v2, threadloader.transforms]),
    st.lists(recipes.moves, max_size=3),
    recipes.tones,
    st.sampled_from([None, torch.channels_last]),
)
def test_whole_batches_equal_torchs(folder, library, moves, tone, layout):
    transform = recipes.build(library, [*moves, ("CenterCrop", {"size": (21, 30)}), *tone])
    dataset = Subset(ImageFolder(folder, transform), range(0, 40, 2))
    assert RESIZE_SLACK or "straight into the batch" in DataLoader(dataset).explain()
    batches = assert_like_torch(dataset, 18, ours={"memory_format": layout})
    assert batches[0][0].is_contiguous(memory_format=layout or torch.contiguous_format)


@pytest.mark.parametrize("kind", [ImageFolder, threadloader.datasets.ImageFolder])
@pytest.mark.parametrize("persistent", [False, True])
def test_same_shuffle_and_batches_with_workers(folder, kind, persistent):
    dataset = kind(folder, train_recipe(v1))
    assert_like_torch(dataset, 17, True, num_workers=3, persistent_workers=persistent)


def test_subsets_and_concatenations_keep_each_parts_transforms(folder):
    first = ImageFolder(folder, eval_recipe(v1))
    plain = v1.Compose([v1.Resize((32, 32)), v1.ToTensor()])
    second = ImageFolder(folder, plain, target_transform=lambda label: label + 10)
    both = ConcatDataset([Subset(first, torch.tensor([3, -1, 7])), second])
    dataset = Subset(both, [-1, *range(30)])
    assert "straight into the batch" in DataLoader(dataset).explain()
    assert_like_torch(dataset, 8, True, num_workers=2)


def test_a_concatenation_with_a_dataset_of_ones_own(folder):
    own = Samples(5, lambda _, index: (torch.rand(3, 32, 32), index))
    assert_like_torch(ImageFolder(folder, train_recipe(v1)) + own, 8, True, num_workers=2)


def test_target_transform_and_collate_fn_run_as_on_a_worker(folder):
    def smooth(label):
        return torch.nn.functional.one_hot(torch.tensor(label), 3) + torch.rand(1)

    def collate(samples):
        assert isinstance(samples[0], tuple) and isinstance(samples[0][0], tv_tensors.Image)
        images, labels = default_collate(samples)
        return images.flip(0), (labels, get_worker_info().id, torch.rand(1))

    transform = v2.Compose([v2.Resize((20, 20)), v2.ToImage()])
    assert_like_torch(ImageFolder(folder, transform, smooth), 6, num_workers=2)
    assert_like_torch(ImageFolder(folder, transform, smooth), 6, num_workers=2, collate_fn=collate)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_samples_of_many_sizes(folder, batch_size):
    transform = v1.Compose([v1.Resize(24), v1.RandomVerticalFlip(), v1.ToTensor()])
    assert_like_torch(ImageFolder(folder, transform), batch_size, num_workers=2)


def test_an_unknown_step_keeps_the_rest_native_and_torchs_draws(folder):
    transform = train_recipe(v1)
    transform.transforms.insert(2, lambda image: image.rotate(torch.randint(90, ()).item()))
    dataset = ImageFolder(folder, transform)
    assert "as written: <lambda>" in DataLoader(dataset).explain()
    assert_like_torch(dataset, 8, True, num_workers=2)


def test_a_seed_from_worker_init_fn_decides_the_crops(folder):
    dataset = ImageFolder(folder, train_recipe(v1))
    batches = assert_like_torch(dataset, 20, num_workers=2, worker_init_fn=torch.manual_seed)
    assert_same(batches[:2], batches[2:])


def test_under_seed_the_crops_are_those_of_the_datasets_own_code(folder):
    dataset = ImageFolder(folder, train_recipe(v1))
    expected = list(DataLoader(dataset, 8, seed=4, native=False))
    for options in ({}, {"num_workers": 3}, {"collate_fn": lambda rows: default_collate(rows)}):
        assert_same(list(DataLoader(dataset, 8, seed=4, **options)), expected)


def test_persistent_workers_keep_the_dataset_that_they_started_with(folder):
    dataset = ImageFolder(folder, eval_recipe(v1))
    loader = DataLoader(dataset, 64, num_workers=2, persistent_workers=True)
    ((images, labels),) = loader
    dataset.transform = eval_recipe(v2, 16)
    dataset.samples.reverse()
    ((later_images, later_labels),) = loader
    assert torch.equal(images, later_images) and torch.equal(labels, later_labels)


def test_the_dataset_is_read_afresh_each_epoch(folder):
    dataset = ImageFolder(folder, eval_recipe(v1))
    loader = DataLoader(dataset, 64, num_workers=2)

    def check():
        ((images, labels),) = loader
        expected = default_collate([dataset[index] for index in range(len(dataset))])
        assert torch.equal(images, expected[0])
        assert torch.equal(labels, expected[1])

    check()
    dataset.transform = eval_recipe(v2, 16)
    dataset.samples = dataset.samples[::-2]
    check()
    dataset.transform.transforms[1].size = (8, 8)
    dataset.target_transform = lambda label: -label
    check()
    dataset.target_transform = lambda label: 2 * label
    check()
    dataset.transform.transforms.append(torch.neg)
    check()


def test_worker_init_fn_runs_and_may_change_the_pipeline(folder):
    dataset, started = ImageFolder(folder, eval_recipe(v1)), shared([])
    list(DataLoader(dataset, 64, num_workers=3, worker_init_fn=lambda n: started.append(n)))
    assert sorted(started) == [0, 1, 2]

    def swap(worker):
        get_worker_info().dataset.transform = eval_recipe(v1, 8 + worker)

    assert_like_torch(dataset, 16, num_workers=2, worker_init_fn=swap)


def test_kept_batches_views_and_aliases_are_never_overwritten(folder):
    dataset = ImageFolder(folder, eval_recipe(v1, 128))
    loader = DataLoader(dataset, 4, num_workers=2)
    expected = [images[1].clone() for images, _ in loader]
    kept = [images[1].numpy()[None][0] for images, _ in loader]
    gc.collect()
    for _ in DataLoader(dataset, 4, True, num_workers=2), *[loader] * 2:
        for images, _ in loader:
            images.zero_()
    assert all((alias == image.numpy()).all() for alias, image in zip(kept, expected, strict=True))


def truncate(path):
    os.truncate(path, os.path.getsize(path) - 20)


DAMAGE = {
    "missing": (os.remove, FileNotFoundError),
    "empty": (lambda path: os.truncate(path, 0), UnidentifiedImageError),
    "truncated": (truncate, OSError),
    "folder": (lambda path: os.remove(path) or os.mkdir(path), ON_OPENING_A_FOLDER),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("unknown_step", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_raises_at_its_batch_with_path_and_index(
    tmp_path, damage, unknown_step, workers
):
    dataset = ImageFolder(make_folder(tmp_path), train_recipe(v1))
    dataset.transform.transforms += [torch.neg] * unknown_step
    path = dataset.samples[13][0]
    DAMAGE[damage][0](path)
    batches = iter(DataLoader(Subset(dataset, range(2, 24)), 4, num_workers=workers))
    next(batches), next(batches)
    with pytest.raises(DAMAGE[damage][1]) as caught:
        next(batches)
    assert caught.match(re.escape(f"{path} (index 11)"))
    assert len(list(batches)) == 3


def test_other_errors_name_the_sample_too(folder):
    dataset = ImageFolder(folder, v1.Compose([v1.RandomCrop(41), v1.ToTensor()]))
    with pytest.raises(ValueError, match=r"(?s)larger.*0000.jpg \(index 0\)"):
        list(DataLoader(dataset, 4, num_workers=1))
    with pytest.raises(IndexError) as caught:
        list(DataLoader(dataset, sampler=[77], num_workers=1))
    assert "77" in caught.value.__notes__[0]
    dataset = ImageFolder(folder, eval_recipe(v1), lambda label: 1 / label)
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(dataset, 4, num_workers=1))
    assert "0000.jpg (index 0)" in caught.value.__notes__[0]


@needs_posix
def test_a_timeout_names_the_file_that_hangs(tmp_path):
    dataset = ImageFolder(make_folder(tmp_path), eval_recipe(v1))
    path = dataset.samples[6][0]
    os.remove(path)
    os.mkfifo(path)
    with pytest.raises(RuntimeError, match="timed out") as caught:
        list(DataLoader(dataset, 12, num_workers=2, timeout=1))
    release = threading.Thread(target=lambda: open(path, "wb").close())
    release.start()
    release.join()
    assert f"{path} (index 6)" in str(caught.value)


def test_real_photos_equal_torchvisions(shared_data):
    dataset = ImageFolder(shared_data("imagenet"), eval_recipe(v1, 224))
    theirs = torch.utils.data.DataLoader(dataset, 50)
    for ours, (images, labels) in zip(DataLoader(dataset, 50, num_workers=2), theirs, strict=True):
        assert torch.equal(ours[0], images)
        assert torch.equal(ours[1], labels)


@pytest.mark.parametrize("unknown_step", [False, True])
def test_a_16_bit_file_is_clipped_as_under_torch_unless_the_folder_is_ours(tmp_path, unknown_step):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.full((9, 9), 0x4000, np.uint16)).save(tmp_path / "a" / "deep.png")
    transform = v1.Compose([v1.CenterCrop(4), v1.PILToTensor(), *[abs] * unknown_step])
    with pytest.warns(UserWarning, match="Pillow clips"):
        ((clipped, _),) = DataLoader(ImageFolder(tmp_path, transform), num_workers=1)
    assert torch.equal(clipped[0], ImageFolder(tmp_path, transform)[0][0])
    ((kept, _),) = DataLoader(threadloader.datasets.ImageFolder(tmp_path, transform), num_workers=1)
    assert (clipped == 255).all() and (kept == 0x40).all()
