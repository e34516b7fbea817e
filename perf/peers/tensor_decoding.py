"""torch's loader on torchvision's v2 transforms: decode to a tensor, and resize as uint8."""

import copy

import torch
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

from threadloader.tools.bench.loaders import start_torch
from threadloader.tools.bench.workload import EVAL_RESIZE, MEAN, SIZE, STD, Workload


def start_tensor_decoding(workload: Workload):
    dataset = copy.copy(workload.dataset())
    dataset.loader = decode
    dataset.transform = v2.Compose(
        [
            crop_steps(workload.recipe),
            _channels_first,
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD, inplace=True),
        ]
    )
    return start_torch(workload, dataset=dataset)


def decode(path: str) -> torch.Tensor:
    return decode_image(path, mode=ImageReadMode.RGB)


def crop_steps(recipe: str) -> v2.Compose:
    steps = {
        "train": [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()],
        "eval": [v2.Resize(EVAL_RESIZE), v2.CenterCrop(SIZE)],
    }
    return v2.Compose(steps[recipe])


def _channels_first(image: torch.Tensor) -> torch.Tensor:
    # Decoded images lie channels last. Reordering them as uint8 moves a quarter of the bytes.
    return image.contiguous()
