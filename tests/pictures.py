"""Generated images and folders, and the recipes that many tests share."""

import io

import numpy as np
import torch
from PIL import Image

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def picture(width, height, seed=0):
    """Hard edges and noise, in which a shift by one pixel or a wrong weight shows."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 2, (height // 5 + 1, width // 5 + 1, 3)) * 235
    levels = blocks.repeat(5, 0).repeat(5, 1)[:height, :width]
    return Image.fromarray((levels + rng.integers(0, 21, levels.shape)).astype(np.uint8))


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pillow_decode(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def make_folder(root, count=24, classes=3):
    """Pictures of many sizes; every seventh is a PNG."""
    for index in range(count):
        folder = root / f"class{index % classes}"
        folder.mkdir(parents=True, exist_ok=True)
        image = picture(40 + index * 7 % 50, 40 + index * 11 % 50, seed=index)
        if index % 7 == 6:
            image.save(folder / f"{index:04}.png")
        else:
            image.save(folder / f"{index:04}.jpg", subsampling=index % 3)
    return root


def eval_recipe(T, size=32):
    return T.Compose([T.Resize(size + 4), T.CenterCrop(size), T.ToTensor(), T.Normalize(MEAN, STD)])


def train_recipe(T, size=32):
    crop = [T.RandomResizedCrop(size), T.RandomHorizontalFlip()]
    return T.Compose([*crop, T.ToTensor(), T.Normalize(MEAN, STD)])


# Pillow-SIMD's filter weights are coarser than Pillow's, which the kernel follows exactly.
RESIZE_SLACK = 2 if "post" in Image.__version__ else 0


def assert_same_pixels(ours, theirs, levels=RESIZE_SLACK):
    """For PIL images, or for tensors that are uint8, scaled to 0..1 or normalised by STD."""
    assert type(ours) is type(theirs)
    if isinstance(ours, Image.Image):
        assert ours.mode == theirs.mode
        ours, theirs = (torch.from_numpy(np.array(image)) for image in (ours, theirs))
    level = 1 / 255 / min(STD) + torch.finfo(ours.dtype).eps if ours.is_floating_point() else 1
    torch.testing.assert_close(ours, theirs, rtol=0, atol=levels * level * 1.001)
