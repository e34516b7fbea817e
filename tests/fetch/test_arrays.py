import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset, get_worker_info
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import threadloader
from tests.images import recipes
from tests.loaders import assert_matches_fork, assert_same
from tests.pictures import RESIZE_SLACK
from threadloader import DataLoader
from threadloader.fetch import whole_batch


def in_memory(kind, transform, target_transform=None, count=30):
    """A torchvision dataset as its constructor would leave it, with generated pixels."""
    dataset, rng = object.__new__(kind), np.random.default_rng(0)
    if issubclass(kind, datasets.MNIST):
        dataset.data = torch.from_numpy(rng.integers(0, 256, (count, 28, 28), dtype=np.uint8))
        dataset.targets = torch.arange(count) % 10
    else:
        planes = rng.integers(0, 256, (count, 3, 32, 32), dtype=np.uint8)
        dataset.data, dataset.targets = planes.transpose(0, 2, 3, 1), list(range(count))
    dataset.transform, dataset.target_transform = transform, target_transform
    return dataset


KINDS = [datasets.MNIST, datasets.FashionMNIST, datasets.CIFAR10, datasets.CIFAR100]


@settings(max_examples=60)
@given(
    st.sampled_from(KINDS),
    st.sampled_from([v1, v2]),
    st.lists(recipes.fixed_moves, max_size=2),
    st.sampled_from([torch.float32, torch.float16, torch.uint8]),
    st.sampled_from([None, torch.channels_last]),
    st.integers(0, 2),
)
def test_images_in_memory_equal_torchs(kind, library, moves, dtype, layout, workers):
    tone = [("PILToTensor", {}), ("ConvertImageDtype", {"dtype": dtype})]
    dataset = Subset(in_memory(kind, recipes.build(library, moves + tone)), range(25, 3, -2))
    loader = DataLoader(dataset, 4, num_workers=workers, memory_format=layout)
    assert RESIZE_SLACK or "straight into the batch" in loader.explain()
    assert_same(list(loader), list(torch.utils.data.DataLoader(dataset, 4)))


@pytest.mark.parametrize("kind", [datasets.MNIST, datasets.CIFAR10])
@pytest.mark.parametrize("collate_fn", [None, lambda samples: (samples[0], len(samples))])
@pytest.mark.parametrize("target_transform", [None, lambda label: label + torch.rand(1)])
def test_user_code_runs_as_on_a_worker(kind, collate_fn, target_transform):
    transform = v1.Compose([v1.ToTensor(), v1.Normalize([0.13], [0.3])])
    assert_matches_fork(
        lambda: in_memory(kind, transform, target_transform), collate_fn=collate_fn, shuffle=True
    )


@pytest.mark.parametrize("kind", [datasets.MNIST, datasets.CIFAR10])
@pytest.mark.parametrize("workers, batch_size", [(0, 4), (2, 4), (2, 400)])
def test_random_steps_have_torchs_draws(kind, workers, batch_size):
    moves = [v1.RandomCrop(32, padding=4), v1.RandomHorizontalFlip()]
    dataset = in_memory(kind, v1.Compose([*moves, v1.ToTensor()]), count=batch_size * 4 + 1)
    assert "straight into the batch" in DataLoader(dataset).explain()
    assert_matches_fork(lambda: dataset, batch_size=batch_size, num_workers=workers, shuffle=True)


def test_a_dataset_in_memory_with_other_steps_keeps_torchs_draws():
    transform = v1.Compose([v1.RandomCrop(24, 2), v1.RandomInvert(), v1.ToTensor()])
    for kind in (datasets.MNIST, datasets.CIFAR10):
        assert_matches_fork(lambda kind=kind: in_memory(kind, transform))


def tensors():
    rows = torch.arange(60.0).view(10, 2, 3)
    extras = torch.arange(10), rows.bfloat16().transpose(1, 2), rows > 9, torch.zeros(10, 0)
    return TensorDataset(rows, *extras)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(Subset(d, torch.tensor([9, -2, 4, 1])), [3, 0, 1])]
)
def test_tensor_dataset(wrap, workers):
    assert "arrays" in DataLoader(wrap(tensors())).explain()
    assert_matches_fork(lambda: wrap(tensors()), batch_size=4, shuffle=True, num_workers=workers)


def test_a_subset_reads_a_series_by_label():
    indices = pytest.importorskip("pandas").Series([7, 8, 9], index=[2, 0, 1])
    assert_matches_fork(lambda: Subset(tensors(), indices))


@pytest.mark.parametrize("place", ["target_transform", "collate_fn"])
def test_user_code_that_edits_a_target_leaves_the_dataset_alone(place):
    def make():
        edit = (lambda label: label.add_(1)) if place == "target_transform" else None
        dataset = in_memory(datasets.CIFAR10, v1.ToTensor(), edit)
        dataset.targets = torch.arange(30)
        # A view would have torch move all targets to shared memory while its worker edits them.
        return dataset, {} if edit else {"collate_fn": lambda rows: rows[0][1].add_(1).clone()}

    assert_matches_fork(make)


def test_odd_indices_mean_what_they_mean_to_the_dataset():
    odd = [[-1, 0], [slice(0, 2), slice(4, 6)], [[1, 2], [3, 4]], torch.tensor([2, 2])]
    assert_matches_fork(tensors, batch_size=1, batch_sampler=odd)
    for dataset in (tensors(), in_memory(datasets.MNIST, v1.ToTensor())):
        with pytest.raises(IndexError, match="99"):
            list(DataLoader(dataset, 2, sampler=[0, 99], num_workers=1))


def test_worker_init_fn_may_give_each_worker_other_tensors():
    def shift(worker):
        dataset = get_worker_info().dataset
        dataset.tensors = (dataset.tensors[0] + worker,)

    assert_matches_fork(tensors, worker_init_fn=shift)


@pytest.mark.parametrize(
    "columns, seconds, first, last",
    [(8, 0, True, True), (8, 0.03, True, False), (70_000, 0, False, False)],
)
def test_the_loop_gathers_a_batch_itself_only_while_that_is_quick(
    monkeypatch, columns, seconds, first, last
):
    on_main, select = [], torch.index_select

    def watched(*args, **kwargs):
        on_main.append(threading.current_thread() is threading.main_thread())
        clock[0] += seconds
        return select(*args, **kwargs)

    clock = [0.0]
    monkeypatch.setattr(torch, "index_select", watched)
    monkeypatch.setattr(whole_batch, "perf_counter", lambda: clock[0])
    rows = torch.rand(12, columns)
    batches = [batch for (batch,) in DataLoader(TensorDataset(rows), num_workers=2)]
    assert torch.equal(torch.cat(batches), rows) and (on_main[0], on_main[-1]) == (first, last)


def test_real_mnist(shared_data):
    transform = v1.Compose([v1.ToTensor(), v1.Normalize((0.1307,), (0.3081,))])
    dataset = threadloader.datasets.MNIST(shared_data("mnist"), train=False, transform=transform)
    ours = list(DataLoader(dataset, 1000, num_workers=2, native=True))
    assert_same(ours, list(torch.utils.data.DataLoader(dataset, 1000)))
