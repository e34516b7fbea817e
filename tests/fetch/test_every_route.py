"""Every route beside torch's loader, over random datasets, wrappers, arguments and edits."""

import random
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import threadloader
from tests.fetch.test_arrays import in_memory
from tests.loaders import (
    Samples,
    Shards,
    assert_matches_fork,
    assert_same,
    draw,
    forked_loader,
    seed_everything,
)
from tests.pictures import make_folder
from threadloader import DataLoader
from threadloader.fetch.catalog import datasets_in
from threadloader.fetch.route import choose_route
from threadloader.settings import Settings

COUNT = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("images"), count=COUNT)


def fixed():
    return v1.Compose([v1.CenterCrop(9), v1.ToTensor(), v1.Normalize([0.5], [0.25])])


def fixed_v2():
    return v2.Compose([v2.CenterCrop(9), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def cropping():
    steps = [v1.RandomResizedCrop(9), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.RandomErasing()]
    return v1.Compose(steps)


def cropping_v2():
    return v2.Compose([v2.RandomCrop(9, 2), v2.RandomVerticalFlip(), v2.ToImage()])


def drawing():
    """With a step that is not known."""
    return v1.Compose([v1.RandomCrop(9), lambda image: image, v1.ToTensor()])


def converting_in_a_branch():
    return v2.Compose([v2.CenterCrop(9), v2.RandomApply([v2.ToImage()]), v2.ToImage()])


def tensors(*_):
    return TensorDataset(torch.arange(3.0 * COUNT).view(COUNT, 3), torch.arange(COUNT))


DATASETS = {
    "tensors": tensors,
    "digits": lambda root, *transforms: in_memory(datasets.MNIST, *transforms, COUNT),
    "cifar": lambda root, *transforms: in_memory(datasets.CIFAR10, *transforms, COUNT),
    "folder": datasets.ImageFolder,
    "our folder": threadloader.datasets.ImageFolder,
    "own": lambda *_: Samples(COUNT, draw),
}
TRANSFORMS = [fixed, fixed_v2, cropping, cropping, cropping_v2, drawing, converting_in_a_branch]
TARGET_TRANSFORMS = [None, None, None, lambda label: label + torch.rand(1)]
WRAPPERS = {
    "list": lambda d: Subset(d, [*range(len(d) - 1, 1, -1), -1]),
    "range": lambda d: Subset(d, range(1, len(d))),
    "array": lambda d: Subset(d, np.arange(len(d))[::-1]),
    "tensor": lambda d: Subset(d, torch.arange(len(d)).roll(3)),
    "split": lambda d: data.random_split(d, [len(d) - 1, 1])[0],
    "concat": lambda d: ConcatDataset([Subset(d, [2, 0]), d]),
}
ORDERS = {
    "plain": lambda d: {"batch_size": 4},
    "shuffled": lambda d: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "generator": lambda d: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "unbatched": lambda d: {"batch_size": None, "sampler": [3, 1, 1, 0, 2]},
    "weighted": lambda d: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1] * 7, 14)},
    "distributed": lambda d: {"batch_size": 2, "sampler": data.DistributedSampler(d, 2, 1)},
    "empty batch": lambda d: {"batch_sampler": [[0, 1], [], [2], np.arange(0), (3, -1), [4]]},
    "arrays": lambda d: {"batch_sampler": [np.arange(3), torch.tensor([5, 5]), [np.int32(1)]]},
    "wrong index": lambda d: {"batch_sampler": [[0, 1], [2, 3], [99], [4, 5], [6]]},
}


def relabel(dataset):
    for _, each in datasets_in(dataset):
        if hasattr(each, "samples"):
            each.samples[2] = each.samples[2][0], each.samples[2][1] + 5
        elif hasattr(each, "targets"):
            each.targets[2] += 5
        elif hasattr(each, "tensors"):
            each.tensors[1].add_(5)


def reorder(dataset):
    for _, each in datasets_in(dataset):
        if isinstance(each, Subset) and type(each.indices) is list:
            each.indices.reverse()
        elif isinstance(each, Subset):
            each.indices = [int(index) for index in each.indices][::-1]
        elif hasattr(each, "samples"):
            each.samples = each.samples[::-1]
        elif hasattr(each, "data"):
            each.data = 255 - each.data
        elif hasattr(each, "tensors"):
            each.tensors = each.tensors[::-1]


def overwrite_pixels(dataset):
    for _, each in datasets_in(dataset):
        if hasattr(each, "data"):
            each.data[:, 12:15] += 7


def resize(dataset):
    for _, each in datasets_in(dataset):
        if hasattr(each, "transform"):
            crop = each.transform.transforms[0]
            crop.size = (crop.size[0] % 20 + 1,) * 2


def swap_transform(dataset):
    for _, each in datasets_in(dataset):
        if hasattr(each, "transform"):
            each.transform, each.target_transform = drawing(), str


EDITS = [relabel, reorder, overwrite_pixels, resize, swap_transform]


def mix(samples):
    return len(samples) and default_collate(samples), random.random(), torch.rand(1)


def edit_and_collate(samples):
    if info := get_worker_info():
        resize(info.dataset)
    return default_collate(samples)


def initialiser(edit):
    def start(worker):
        seed_everything(worker)
        if edit and worker == 0:
            edit(get_worker_info().dataset)

    return start


def epochs_of(loader, edit=None, inference_at=None):
    """The batches, or the types of the errors. The loop edits the dataset after each."""
    seen = []
    for _ in range(2):
        batches = iter(loader)
        for number in range(99):
            try:
                with torch.inference_mode() if number == inference_at else nullcontext():
                    batch = next(batches)
            except StopIteration:
                break
            except Exception as error:
                batch = type(error)
            if isinstance(loader, DataLoader) and number != inference_at:  # torch's may leak it
                leaves = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(batch))
                assert not any(leaf.is_inference() for leaf in leaves)
            seen.append((batch, draw(None, number)))
            if edit:
                edit(loader.dataset)
    return seen


def optional(values):
    return st.none() | st.sampled_from(values)


@settings(max_examples=100, phases=[Phase.generate])  # shrinking would fork for minutes
@given(
    kind=st.sampled_from(list(DATASETS)),
    transform=st.sampled_from(TRANSFORMS),
    target_transform=st.sampled_from(TARGET_TRANSFORMS),
    wrappers=st.lists(st.sampled_from(list(WRAPPERS)), max_size=2),
    order=st.sampled_from(list(ORDERS)),
    collate_fn=optional([mix, edit_and_collate]),
    worker_init_fn=optional([initialiser(edit) for edit in (None, *EDITS)]),
    workers=st.integers(0, 2),
    prefetch_factor=st.integers(1, 2),
    persistent=st.booleans(),
    edit=optional(EDITS),
    inference_at=optional([0, 1]),
)
def test_batches_equal_torchs(
    folder,
    kind,
    transform,
    target_transform,
    wrappers,
    order,
    workers,
    prefetch_factor,
    persistent,
    edit,
    inference_at,
    **options,
):
    if workers:
        options["persistent_workers"] = persistent
        options |= {"num_workers": workers, "prefetch_factor": prefetch_factor}

    def run(make_loader):
        seed_everything(5)
        dataset = DATASETS[kind](folder, transform(), target_transform)
        for name in wrappers:
            dataset = WRAPPERS[name](dataset)
        loader = make_loader(dataset, **ORDERS[order](dataset), **options)
        event(choose_route(Settings.of(loader)).why)
        return epochs_of(loader, edit, inference_at)

    assert_same(run(DataLoader), run(forked_loader))


@settings(max_examples=10, phases=[Phase.generate])
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=3),
    st.sampled_from([None, 1, 2]),
    st.booleans(),
    st.booleans(),
)
def test_streams_equal_torchs(sizes, batch_size, drop_last, persistent):
    def run(make_loader):
        seed_everything(5)
        options = {"drop_last": drop_last and bool(batch_size), "persistent_workers": persistent}
        loader = make_loader(Shards(sizes), batch_size, num_workers=len(sizes), **options)
        return epochs_of(loader, lambda dataset: None, inference_at=1)

    assert_same(run(DataLoader), run(forked_loader))


@settings(max_examples=60, phases=[Phase.generate])
@given(
    kind=st.sampled_from(list(DATASETS)),
    transform=st.sampled_from(TRANSFORMS),
    target_transform=st.sampled_from(TARGET_TRANSFORMS),
    wrappers=st.lists(st.sampled_from(list(WRAPPERS)), max_size=2),
    batch_sampler=st.lists(st.lists(st.sampled_from([0, 1, 2, 3, 99]), max_size=3), max_size=4),
    collate_fn=optional([mix]),
    num_workers=st.integers(0, 2),
    on_error=st.sampled_from(["skip", "skip", "raise"]),
)
def test_seed_and_skipping_give_what_the_datasets_own_code_does(
    folder, kind, transform, target_transform, wrappers, **options
):
    def run(native):
        seed_everything(5)
        dataset = DATASETS[kind](folder, transform(), target_transform)
        for name in wrappers:
            dataset = WRAPPERS[name](dataset)
        return epochs_of(DataLoader(dataset, seed=3, native=native, **options))

    assert_same(run(None), run(False))


def largest_while_the_loop_edits(**options):
    rows = torch.zeros(40, 1 << 17)
    loader = DataLoader(TensorDataset(rows), 4, num_workers=1, **options)
    return max((rows.add_(1), batch.max())[1] for (batch,) in loader)


def test_the_loop_edits_data_that_is_too_large_to_copy():
    with pytest.raises(RuntimeError, match=r"dataset.tensors\[0\] was edited in place"):
        largest_while_the_loop_edits()
    assert largest_while_the_loop_edits(isolation="deep") == 0


def test_shared_memory_is_read_as_it_is_now():
    rows = torch.zeros(12).share_memory_()
    loader = DataLoader(TensorDataset(rows), num_workers=1, prefetch_factor=1)
    assert [(rows.add_(1), int(batch))[1] for (batch,) in loader][-1] >= 10


COLLATIONS = {
    "an entry for tensors": lambda: mock.patch.dict(
        default_collate_fn_map, {torch.Tensor: lambda batch, **_: torch.stack(batch).half()}
    ),
    "an entry for images": lambda: mock.patch.dict(
        default_collate_fn_map, {tv_tensors.Image: lambda batch, **_: torch.cat(batch)}
    ),
    "v2's return type": lambda: tv_tensors.set_return_type("TVTensor"),
}


@pytest.mark.parametrize("collation", COLLATIONS)
@pytest.mark.parametrize("kind", ["tensors", "cifar", "folder", "wrapped"])
def test_changes_to_default_collate_hold(folder, collation, kind):
    dataset = DATASETS[kind.replace("wrapped", "folder")](folder, cropping_v2(), None)
    if kind == "wrapped":
        dataset = Samples(COUNT, lambda _, index, inner=dataset: inner[index])
    with COLLATIONS[collation]():
        assert_matches_fork(lambda: dataset, num_workers=0)


def test_names_as_targets_come_as_torch_collates_them(folder):
    assert_matches_fork(lambda: datasets.ImageFolder(folder, fixed(), "abc".__getitem__))


@pytest.mark.parametrize("how", ["memory", "step", "dataset"])
def test_the_loop_steers_persistent_workers_through_what_they_share(folder, how):
    dataset = datasets.ImageFolder(folder, fixed())
    step = dataset.transform.transforms[-1]
    step.mean = torch.zeros(1).share_memory_() if how == "memory" else torch.zeros(1)
    threadloader.shared({"memory": [], "step": step, "dataset": dataset}[how])
    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=True)
    list(loader), step.mean.fill_(1)
    assert_same(list(loader), list(data.DataLoader(dataset, 4)))
