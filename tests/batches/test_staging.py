import numpy as np
import pytest
import torch

from threadloader.batches.host import HostMemory
from threadloader.batches.staging import ImageBuffer, Staging

from .records import check_menagerie, menagerie


@pytest.fixture
def staging():
    return Staging(HostMemory().take)


@pytest.mark.parametrize("rows", [3, 2])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_what_workers_write_is_the_result(dtype, layout, channels, rows):
    values = (torch.rand(3, channels, 4, 5) * 255).to(dtype)
    images = ImageBuffer(HostMemory().take, values.shape, dtype, layout is torch.channels_last)
    images.array[:] = values.view(torch.uint8).numpy().view(f"u{dtype.itemsize}")
    expected = values[:rows].clone(memory_format=layout)
    result = images.result(rows)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)
    assert result.untyped_storage().nbytes() == result.nbytes and not result._is_view()


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (300, 1000)])
def test_empty_gives_an_ordinary_tensor(staging, shape):
    tensor, model = staging.empty(shape, torch.float32), torch.empty(shape)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == (shape, model.stride(), model.dtype)


def test_keep_parts_every_kind_of_batch_from_the_dataset(staging):
    values = torch.rand(2, 4)
    expected, original = values.clone(), menagerie(values)
    original["graph"].nodes = expected  # it cannot see into such an object
    kept = staging.unshare(original)
    for place in (values, original["tagged"], original["packed"].data):
        place.zero_()
    check_menagerie(kept, expected)


def test_keep_shields_the_dataset_from_a_method_that_works_in_place(staging):
    graph = menagerie(torch.rand(2, 4))["graph"]
    assert staging.unshare(graph).to("meta").nodes.is_meta
    assert graph.nodes.is_cpu


def test_keep_copies_arrays_in_their_own_order(staging):
    array = np.asfortranarray(np.arange(6).reshape(2, 3))
    kept = staging.unshare(array)
    assert not np.shares_memory(kept, array) and kept.flags.f_contiguous
    assert np.array_equal(kept, array)


def test_keep_copies_a_repeated_tensor_once(staging):
    tensor = torch.ones(3)
    first, second = staging.unshare([tensor, tensor])
    assert first is second and first is not tensor


def test_keep_does_not_copy_what_was_collated_in_place(staging):
    collated = torch.empty(0).new(staging.storage(24))
    assert staging.unshare(collated) is collated


def test_keep_does_not_mistake_new_memory_for_a_dropped_storage():
    staging = Staging(lambda size: torch.empty(size, dtype=torch.uint8))
    addresses = {staging.storage(64).data_ptr() for _ in range(50)}
    scratch = [torch.empty(16) for _ in range(50)]
    assert addresses.isdisjoint(tensor.data_ptr() for tensor in scratch)
    assert all(new is not old for new, old in zip(staging.unshare(scratch), scratch, strict=True))


def test_keep_leaves_what_it_cannot_copy(staging):
    leaves = [torch.ones(2, requires_grad=True), torch.eye(2).to_sparse(), object()]
    assert all(new is old for new, old in zip(staging.unshare(leaves), leaves, strict=True))
