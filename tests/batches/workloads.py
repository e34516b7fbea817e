"""A dataset for each way that a batch can be made, and a loop that trains on a slow device."""

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate, get_worker_info

from threadloader import DataLoader, datasets
from threadloader import transforms as T

from ..datasets.files import idx_bytes
from ..loaders import Samples
from ..pictures import train_recipe

COUNT = 38  # so that the last batch is short
SLOW_KERNEL_CYCLES = 20_000_000


def noise(index, side=48):
    return torch.rand(3, side, 48, generator=torch.Generator().manual_seed(index))


def labelled(dataset, index):
    return noise(index), index


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        indices = range(info.id, COUNT, info.num_workers) if info else range(COUNT)
        return (labelled(self, index) for index in indices)


def mix(samples):
    images, labels = default_collate(samples)
    return [images + images.roll(1, 0), labels]


def drop_first(samples):
    return [part[1:] for part in default_collate(samples)]


def digits(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (COUNT, 28, 28), np.uint8)
    (folder / "train-images-idx3-ubyte").write_bytes(idx_bytes(pixels))
    (folder / "train-labels-idx1-ubyte").write_bytes(idx_bytes(pixels[:, 0, 0] % 10))
    return datasets.MNIST(folder, transform=T.Compose([T.ToTensor(), T.Normalize((0.1,), (0.3,))]))


def _photos(folder):
    return datasets.ImageFolder(folder, train_recipe(T, 48))


def _tensors(folder):
    return TensorDataset(torch.stack([noise(index) for index in range(COUNT)]), torch.arange(COUNT))


def _uneven(folder):
    return Samples(COUNT, lambda _, index: (noise(index, 33 + index // 4 * 5 % 9), index))


# The route, the dataset and the collate_fn.
WORKLOADS = {
    "images": ("images", _photos, None),
    "images with collate_fn": ("images", _photos, mix),
    "grey pixels": ("arrays", digits, None),
    "tensors": ("arrays", _tensors, None),
    "python": ("python", lambda _: Samples(COUNT, labelled), None),
    "python with slices": ("python", lambda _: Samples(COUNT, labelled), drop_first),
    "python with uneven shapes": ("python", _uneven, None),
    "stream": ("python", lambda _: Stream(), None),
}


def make_loader(workload, folder, num_workers=2, **options):
    route, make, collate_fn = WORKLOADS[workload]
    options["seed"] = 1
    loader = DataLoader(make(folder), 4, num_workers=num_workers, collate_fn=collate_fn, **options)
    assert loader.explain().split()[1] == route
    return loader


def train(loader, epochs=2, stop_after=None):
    """Each step reads its batch only after a slow kernel, when the loop has long dropped it."""
    seen = []
    for _ in range(epochs):
        for number, batch in enumerate(loader, 1):
            torch.cuda._sleep(SLOW_KERNEL_CYCLES)
            seen.append([part.to("cuda", non_blocking=True).clone() for part in batch])
            if number == stop_after:
                break
    torch.cuda.synchronize()
    return seen


def on_host(loader, epochs=2, stop_after=None):
    return [batch for _ in range(epochs) for batch in list(loader)[:stop_after]]


def assert_same_batches(ours, expected):
    assert len(ours) == len(expected) > 0
    for batch, other in zip(ours, expected, strict=True):
        for part, wanted in zip(batch, other, strict=True):
            torch.testing.assert_close(part.cpu(), wanted, rtol=0, atol=0, check_stride=True)
