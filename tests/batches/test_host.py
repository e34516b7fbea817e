import weakref

import pytest
import torch

from threadloader import DataLoader
from threadloader.batches.host import HostMemory
from threadloader.batches.staging import ImageBuffer, Staging

from ..loaders import Samples

SIZE = 1 << 20

ALIASES = {
    "tensor": lambda tensor: tensor,
    "view": lambda tensor: tensor[1:, ::2],
    "detached": lambda tensor: tensor.detach(),
    "numpy slice": lambda tensor: tensor.numpy()[1:],
    "memoryview": lambda tensor: memoryview(tensor.numpy()),
    "storage": lambda tensor: tensor.untyped_storage(),
    "dlpack": torch.from_dlpack,
}
MAKERS = {
    "images": lambda take: ImageBuffer(take, (4, 1, 256, 256), torch.float32, False).result(4),
    "empty": lambda take: Staging(take).empty((4, SIZE // 4), torch.uint8),
    "storage": lambda take: torch.ByteTensor().new(Staging(take).storage(SIZE)).view(4, -1),
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("maker", MAKERS)
def test_a_block_is_reused_only_when_its_last_alias_is_gone(maker, alias):
    host = HostMemory()
    tensor = MAKERS[maker](host.take)
    address, kept = tensor.data_ptr(), ALIASES[alias](tensor)
    del tensor
    other = host.take(SIZE)
    assert other.data_ptr() != address
    del kept
    assert list(host._spare) and host.take(SIZE).data_ptr() == address


def test_a_block_serves_only_sizes_near_its_own():
    host = HostMemory()
    address = host.take(SIZE).data_ptr()
    others = [host.take(SIZE + 1), host.take(SIZE // 3)]
    assert address not in [block.data_ptr() for block in others]
    block = host.take(SIZE - 100)
    assert (block.data_ptr(), block.untyped_storage().nbytes()) == (address, SIZE - 100)


@pytest.mark.parametrize("size", [0, 1, 1000, SIZE + 1])
def test_blocks_are_aligned(size):
    block = HostMemory().take(size)
    assert (len(block), block.data_ptr() % 64) == (size, 0)


def test_few_blocks_are_spared_and_clear_frees_them():
    host = HostMemory()
    blocks = [host.take(SIZE) for _ in range(20)]
    del blocks
    spare = [weakref.ref(block) for block in host._spare]
    assert 0 < len(spare) <= 4
    host.clear()
    assert not any(block() is not None for block in spare)


def test_rows_kept_from_the_loader_are_never_overwritten():
    dataset = Samples(40, lambda _, index: torch.full((SIZE // 8,), index))
    rows = [batch.numpy()[1, :2] for batch in DataLoader(dataset, 2, num_workers=2)]
    assert [row.tolist() for row in rows] == [[index, index] for index in range(1, 40, 2)]
