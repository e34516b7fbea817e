"""Strategies for transforms, as (name, settings) pairs that any library can build."""

import numpy as np
import torch
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode

side = st.integers(1, 70)
size = side | st.tuples(side, side)
# torch's antialiased resize of a float tensor to one column repeats its first row.
resized = size.filter(lambda size: (size if isinstance(size, int) else size[1]) > 1)
filters = st.sampled_from(
    [InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC]
)
# Before release 2, numpy breaks the pattern of a mirrored border that is wider than the image.
MIRRORED = ["reflect", "symmetric"] if int(np.__version__.split(".")[0]) >= 2 else []
padding_modes = st.sampled_from(["constant", "edge", *MIRRORED])
margin = st.integers(0, 12)
level = st.integers(0, 255)


def step(name, **settings):
    return st.tuples(st.just(name), st.fixed_dictionaries(settings))


def random_crop(fill):
    return step(
        "RandomCrop",
        size=size,
        padding=st.none() | margin | st.tuples(margin, margin) | st.tuples(*[margin] * 4),
        pad_if_needed=st.just(True),
        fill=fill,
        padding_mode=padding_modes,
    )


fixed_moves = st.one_of(
    step("Resize", size=resized, interpolation=filters),
    step("Resize", size=st.integers(20, 40), max_size=st.integers(71, 90), interpolation=filters),
    step("CenterCrop", size=size),
    step("RandomHorizontalFlip", p=st.sampled_from([0.0, 1.0])),
    step("RandomVerticalFlip", p=st.sampled_from([0.0, 1.0])),
)
moves = st.one_of(
    fixed_moves,
    random_crop(level | st.tuples(level, level, level)),
    step(
        "RandomResizedCrop",
        size=resized,
        scale=st.sampled_from([(0.08, 1.0), (0.9, 1.0), (1.5, 2.0)]),
        interpolation=filters,
    ),
    step("RandomHorizontalFlip"),
    step("RandomVerticalFlip"),
)
normalize = ("Normalize", {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]})
tones = st.sampled_from(
    [
        [("PILToTensor", {})],
        [("ToTensor", {})],
        [("ToTensor", {}), normalize],
        [("ToTensor", {}), normalize, ("ConvertImageDtype", {"dtype": torch.bfloat16})],
        [("PILToTensor", {}), ("ConvertImageDtype", {"dtype": torch.float16}), normalize],
        [("PILToTensor", {}), ("ConvertImageDtype", {"dtype": torch.float64})],
    ]
)


def build(library, steps):
    return library.Compose([getattr(library, name)(**settings) for name, settings in steps])


def resizes(steps):
    return sum("Resize" in name for name, _ in steps)


def seeded(transform, image, seed=0):
    """The result, and the next random number after it."""
    torch.manual_seed(seed)
    return transform(image), torch.rand(1).item()
