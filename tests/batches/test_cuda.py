import gc
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, TensorDataset

from threadloader import DataLoader, datasets
from threadloader import transforms as T
from threadloader.batches.tensors import move
from threadloader.engine.prefetcher import Prefetcher

from ..loaders import Samples
from ..pictures import MEAN, STD, eval_recipe
from .records import check_menagerie, menagerie
from .workloads import (
    SLOW_KERNEL_CYCLES,
    WORKLOADS,
    assert_same_batches,
    labelled,
    make_loader,
    on_host,
    train,
)


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 0}, {"memory_format": torch.channels_last}], ids=str
)
def test_no_batch_is_overwritten_under_a_slow_kernel(cuda, folder, workload, options):
    seen = train(make_loader(workload, folder, device="cuda", **options))
    assert_same_batches(seen, on_host(make_loader(workload, folder, **options)))


@pytest.mark.parametrize("workload", ["images", "python"])
def test_no_batch_is_read_or_refilled_during_a_slow_copy(cuda, folder, workload, monkeypatch):
    def move_slowly(leaf, device, non_blocking):
        if leaf.is_cpu:
            torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        return move(leaf, device, non_blocking)

    monkeypatch.setattr("threadloader.batches.cuda.move", move_slowly)
    loader = make_loader(workload, folder, device="cuda")
    seen = [[part.clone() for part in batch] for _ in range(2) for batch in loader]
    assert_same_batches(seen, on_host(make_loader(workload, folder)))


@pytest.mark.parametrize("workload", ["images", "python"])
@pytest.mark.parametrize("persistent", [False, True])
def test_batches_dropped_on_their_way_harm_no_later_one(cuda, folder, workload, persistent):
    make = partial(make_loader, workload, folder, persistent_workers=persistent)
    seen = train(make(device="cuda"), epochs=4, stop_after=2)
    assert_same_batches(seen, on_host(make(), epochs=4, stop_after=2))


def test_kept_batches_stay_right_and_a_leftover_to_does_nothing(cuda, folder):
    loader = make_loader("images", folder, device="cuda", pin_memory=True)
    kept = on_host(loader)
    loader.close()
    assert all(part.is_cuda and part.to("cuda") is part for batch in kept for part in batch)
    assert_same_batches(kept, on_host(make_loader("images", folder)))


def test_the_loop_may_run_on_a_stream_of_its_own(cuda, folder):
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = train(make_loader("python", folder, device="cuda"))
    assert_same_batches(seen, on_host(make_loader("python", folder)))


@pytest.mark.parametrize("memory_format", [None, torch.channels_last])
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_images_have_the_hosts_values_to_the_bit(cuda, folder, tmp_path, dtype, memory_format):
    root = shutil.copytree(folder, tmp_path / "pictures")
    min((root / "class1").iterdir()).write_bytes(b"its row is left out")
    tone = [T.ConvertImageDtype(dtype), T.Normalize(MEAN, STD)] if dtype.is_floating_point else []
    dataset = datasets.ImageFolder(root, T.Compose([T.CenterCrop(32), T.PILToTensor(), *tone]))
    options = {"num_workers": 2, "memory_format": memory_format, "on_error": "skip", "native": True}
    expected = list(DataLoader(dataset, 16, **options))
    assert [(len(images), images.dtype) for images, _ in expected] == [
        (rows, dtype) for rows in (15, 16, 6)
    ]
    assert_same_batches(list(DataLoader(dataset, 16, device="cuda", **options)), expected)


def test_datasets_with_different_values_share_no_table(cuda, folder):
    recipes = eval_recipe(T), T.Compose([T.CenterCrop(32), T.ToTensor()])
    dataset = ConcatDataset([datasets.ImageFolder(folder, recipe) for recipe in recipes])
    loader = DataLoader(dataset, 16, num_workers=2, device="cuda", native=True)
    assert_same_batches(list(loader), list(DataLoader(dataset, 16)))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_every_kind_of_batch_keeps_its_type(cuda, num_workers):
    values = torch.rand(2, 4)
    dataset = Samples(3, lambda *_: values[0])
    loader = DataLoader(
        dataset, num_workers=num_workers, collate_fn=lambda _: menagerie(values), device="cuda"
    )
    for batch in loader:
        assert all(place.is_cuda for place in check_menagerie(batch, values))


def test_odd_tensors_arrive(cuda):
    odd = [
        torch.empty(0, 3),
        torch.tensor(2.5, dtype=torch.float64),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
        torch.arange(3).expand(2, 3),
        torch.arange(12).view(3, 4)[1:, ::2],
        torch.ones(2, requires_grad=True),
    ]
    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: odd, device="cuda")
    assert all(tensor.is_cuda for tensor in batch)
    assert [(t.dtype, t.tolist(), t.requires_grad) for t in batch] == [
        (t.dtype, t.tolist(), t.requires_grad) for t in odd
    ]


def test_a_tensor_on_the_device_is_left_alone(cuda):
    there = torch.arange(3).to("cuda")
    (batch,) = DataLoader([0], collate_fn=lambda _: there, device="cuda")
    assert batch is there


def test_a_dataset_may_reuse_its_own_pinned_buffer(cuda):
    scratch = torch.empty(4096, pin_memory=True)
    dataset = Samples(8, lambda _, index: [scratch.fill_(index)])
    seen = train(DataLoader(dataset, batch_size=None, device="cuda"), epochs=1)
    assert [batch[0].unique().tolist() for batch in seen] == [[index] for index in range(8)]


def memory_growth():
    """In batches, for a loop that runs far ahead of the device."""
    batch_bytes = 1 << 19
    dataset = TensorDataset(torch.zeros(1, batch_bytes, dtype=torch.uint8))
    loader = DataLoader(dataset, sampler=[0] * 12, num_workers=2, device="cuda")
    gc.collect()
    torch.cuda.empty_cache()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for _ in range(3):
        for _ in loader:
            torch.cuda._sleep(SLOW_KERNEL_CYCLES)
    del _
    torch.cuda.synchronize()
    assert torch.cuda.memory_allocated() == allocated
    return (torch.cuda.memory_reserved() - reserved) / batch_bytes


def test_device_memory_is_flat(cuda):
    assert memory_growth() <= 12


def contexts_after_loading_to_the_second_gpu():
    dataset = Samples(40, labelled)
    for images, _ in DataLoader(dataset, 4, num_workers=2, device="cuda:1", pin_memory=True):
        assert images.device == torch.device("cuda:1")
    return [index for index in range(2) if torch._C._cuda_hasPrimaryContext(index)]


def test_no_context_appears_on_another_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if cuda is not None:  # simulated
        assert contexts_after_loading_to_the_second_gpu() == [1]
        return
    # Other tests have left contexts in this process.
    code = "from tests.batches.test_cuda import *\n"
    code += "assert contexts_after_loading_to_the_second_gpu() == [1]"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_cuda_means_the_current_device(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    loader = DataLoader(Samples(8, labelled), 4, num_workers=1, device="cuda")
    for index in (1, 0):
        with torch.cuda.device(index):
            assert {part.device.index for batch in loader for part in batch} == {index}


def test_construction_creates_no_context(machine):
    DataLoader([0], device="cuda")
    DataLoader([0], device="cuda:1")
    with pytest.raises(RuntimeError, match="device='cuda:2' is not available.* 2 CUDA device"):
        DataLoader([0], device="cuda:2")
    assert not machine.contexts


def test_levels_cross_the_bus_on_one_side_stream(machine, folder):
    images, labels = zip(*make_loader("images", folder, device="cuda"), strict=True)
    tables = len(images) * 3 * 256 * 4
    sent = sum(map(torch.numel, images)) + sum(each.nbytes for each in labels) + tables
    assert sum(size for _, size in machine.copies) == sent
    (stream,) = {stream for stream, _ in machine.copies}
    assert stream not in machine.default_streams


def test_the_copy_runs_one_batch_ahead_and_the_loop_does_not_wait(machine, folder, monkeypatch):
    def finish_all_first(prefetcher, wait=Prefetcher._wait):
        for job in prefetcher._jobs:
            prefetcher._finish(job)
        return wait(prefetcher)

    monkeypatch.setattr(Prefetcher, "_wait", finish_all_first)
    batches = iter(make_loader("python", folder, device="cuda"))
    for handed_over in (1, 2, 3):
        next(batches)
        assert len(machine.copies) == 2 * (handed_over + 1)
    assert machine.host_waits == 0
