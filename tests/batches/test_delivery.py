import warnings

import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision import tv_tensors

from threadloader import DataLoader
from threadloader.batches.delivery import check_device

from ..loaders import Samples
from .records import check_menagerie, menagerie
from .workloads import WORKLOADS, assert_same_batches, make_loader, on_host


@pytest.mark.parametrize("device", ["cuda:99", 99, "mps:9", "xla", "hpu", "gpu", 1.5])
def test_a_missing_device_is_named_at_construction(device):
    with pytest.raises(RuntimeError, match=f"^device={device!r} is not available: [^\n]+$"):
        DataLoader([0], device=device)


def test_devices_that_are_always_there():
    assert check_device(None) is None
    assert check_device("cpu") == torch.device("cpu")


def test_any_other_device_gets_plain_copies(folder):
    batches = list(make_loader("images", folder, device="meta"))
    assert {part.device.type for batch in batches for part in batch} == {"meta"}
    assert (batches[0][0].shape, batches[0][0].dtype) == ((4, 3, 48, 48), torch.float32)


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("num_workers", [0, 2])
def test_channels_last_changes_only_the_strides(folder, workload, num_workers):
    plain = on_host(make_loader(workload, folder, num_workers), epochs=1)
    expected = [[images.clone(memory_format=torch.channels_last), rest] for images, rest in plain]
    loader = make_loader(workload, folder, num_workers, memory_format=torch.channels_last)
    assert_same_batches(list(loader), expected)


@pytest.mark.parametrize(
    "memory_format, strides",
    [
        (torch.contiguous_format, [(8, 4, 2, 1), (1, 2, 4, 8, 16)]),
        (torch.channels_last, [(8, 1, 4, 2), (1, 2, 4, 8, 16)]),
        (torch.channels_last_3d, [(1, 2, 4, 8), (16, 1, 8, 4, 2)]),
    ],
)
def test_a_format_applies_to_its_own_number_of_dimensions(memory_format, strides):
    image = tv_tensors.Image(torch.rand(2, 2, 2, 2).permute(3, 2, 1, 0))
    video = torch.rand(2, 2, 2, 2, 2).permute(4, 3, 2, 1, 0)
    (batch,) = DataLoader([0], collate_fn=lambda _: [image, video], memory_format=memory_format)
    assert [part.stride() for part in batch] == strides
    assert type(batch[0]) is tv_tensors.Image
    assert torch.equal(batch[0], image) and torch.equal(batch[1], video)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("workload", WORKLOADS)
def test_mps_gets_the_same_batches(mps, folder, workload):
    kept = on_host(make_loader(workload, folder, device="mps", pin_memory=True))
    assert all(part.is_mps for batch in kept for part in batch)
    assert_same_batches(kept, on_host(make_loader(workload, folder)))


def test_mps_gets_float32_with_one_notice(mps):
    loader = DataLoader(Samples(4, lambda _, i: (i / 3, i)), 2, num_workers=1, device="mps")
    with pytest.warns(UserWarning, match="MPS has no float64") as notices:
        batches = on_host(loader)
    assert sum("MPS" in str(notice.message) for notice in notices) == 1
    expected = [[torch.tensor([i / 3, (i + 1) / 3]), torch.tensor([i, i + 1])] for i in (0, 2)]
    assert_same_batches(batches, expected * 2)


def test_mps_has_no_notice_without_float64(mps):
    with warnings.catch_warnings(action="error"):
        ((values,),) = DataLoader(TensorDataset(torch.ones(2)), 2, device="mps")
    assert values.tolist() == [1, 1]


def test_on_mps_every_kind_of_batch_keeps_its_type(mps):
    values = torch.rand(2, 4)
    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: menagerie(values), device="mps")
    assert all(place.is_mps for place in check_menagerie(batch, values))
