"""Samples that render straight into their rows of the batch."""

import io
from unittest import mock

import pytest
import torch
from PIL import Image
from torchvision import transforms as v1

from tests.images.rendering import needs_kernel
from tests.loaders import Samples, assert_matches_fork, assert_same, forked_loader
from tests.pictures import encode, picture, train_recipe
from threadloader import DataLoader

pytestmark = needs_kernel

PHOTOS = [encode(picture(50, 40, seed)) for seed in range(4)]
RECIPE, SMALLER = train_recipe(v1, 16), train_recipe(v1, 8)


def view(index, recipe=RECIPE):
    return recipe(Image.open(io.BytesIO(PHOTOS[index % 4])).convert("RGB"))


def kept_and_returned(dataset, index):
    return dataset.kept.setdefault(index % 6, view(index))


def kept_as_a_view(dataset, index):
    image = view(index)
    dataset.kept[index] = image[0].numpy()
    return image, sum(float(each.sum()) for each in dataset.kept.values())


def in_varying_order(dataset, index):
    first, second = view(index), view(index + 1)
    return (first, second) if index % 7 else (second, first)


LOADS = {
    "plain": lambda _, index: (view(index), index),
    "two sizes in a dict": lambda _, index: {"a": view(index), "b": [view(index, SMALLER)]},
    "edited in place": lambda _, index: view(index).mul_(index),
    "returned twice": lambda _, index: (view(index),) * 2,
    "replaced": lambda _, index: view(index) + 1,
    "replaced at times": lambda _, index: view(index) if index % 9 else view(index).flip(0),
    "made again at times": lambda _, index: [view(index) for _ in range(1 + (index % 5 == 4))][-1],
    "transposed in place": lambda _, index: view(index).transpose_(1, 2),
    "another shape later": lambda _, index: view(index, RECIPE if index < 20 else SMALLER),
    "another dtype": lambda _, index: view(index).view(torch.int32),
    "a part": lambda _, index: view(index)[:1],
    "in varying order": in_varying_order,
    "kept and returned": kept_and_returned,
    "kept as a view": kept_as_a_view,
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("load", LOADS)
def test_batches_are_torchs_although_the_loop_edits_them(load, workers):
    def run(kind):
        torch.manual_seed(0)
        seen, loader = [], kind(Samples(38, LOADS[load], kept={}), 4, num_workers=workers)
        for batch in (batch for _ in range(2) for batch in loader):
            for leaf in torch.utils._pytree.tree_leaves(batch):
                seen.append((leaf.clone(), leaf.stride(), leaf.untyped_storage().nbytes()))
                leaf.zero_()
        return seen

    assert_same(run(DataLoader), run(forked_loader))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("load", ["plain", "two sizes in a dict", "edited in place"])
def test_after_the_first_batch_nothing_is_stacked(load, workers):
    with mock.patch.object(torch, "stack", wraps=torch.stack) as stack:
        next(iter(DataLoader(Samples(4, LOADS[load]), 4, num_workers=workers)))
        for_one = stack.call_count
        assert len(list(DataLoader(Samples(20, LOADS[load]), 4, num_workers=workers))) == 5
    assert stack.call_count == 2 * for_one > 0


@pytest.mark.parametrize("workers", [0, 1])
def test_a_later_epoch_stacks_nothing(workers):
    loader = DataLoader(Samples(8, LOADS["plain"]), 4, num_workers=workers)
    list(loader)
    with mock.patch.object(torch, "stack", wraps=torch.stack) as stack:
        assert len(list(loader)) == 2
    assert stack.call_count == 0


def test_getitems_fills_rows_too():
    class Batched(Samples):
        def __getitems__(self, indices):
            return [(view(index), index) for index in indices]

    assert_matches_fork(lambda: Batched(22), batch_size=4)
    with mock.patch.object(torch, "stack", wraps=torch.stack) as stack:
        list(DataLoader(Batched(20), 4, num_workers=1))
    assert stack.call_count == 1


def test_a_skipped_sample_leaves_no_row_behind():
    def load(_, index):
        return view(index, v1.Compose([v1.CenterCrop(9), v1.ToTensor()])), 1 / (index - 9)

    images = [each for each, _ in DataLoader(Samples(16, load), 4, num_workers=1, on_error="skip")]
    expected = [load(None, index)[0] for index in range(16) if index != 9]
    assert torch.equal(torch.cat(images), torch.stack(expected))
