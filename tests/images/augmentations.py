"""Strategies for augmentations, as (name, settings) pairs, and a measure of how results differ."""

import random

import numpy as np
import torch
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode

from tests.images.recipes import level, margin, padding_modes, step

NEAREST, BILINEAR, BICUBIC = map(InterpolationMode, ("nearest", "bilinear", "bicubic"))

fills = level | st.tuples(level, level, level)
p = st.sampled_from([0.5, 1.0])
amount = st.sampled_from([0, 0.4, 1.5, (0.7, 0.7)])
degrees = st.sampled_from([0, 25, 180, (90, 90), (-45, -45)])
centers = st.none() | st.tuples(margin, margin)

jitter = step(
    "ColorJitter",
    brightness=amount,
    contrast=amount,
    saturation=amount,
    hue=st.sampled_from([0, 0.1, 0.5]),
)
per_pixel = st.one_of(
    step("Grayscale", num_output_channels=st.just(3)),
    step("RandomGrayscale", p=p),
    step("RandomSolarize", threshold=level | st.floats(0, 255), p=p),
)
blur = step(
    "GaussianBlur",
    kernel_size=st.sampled_from([1, 3, (5, 9), 23]),
    sigma=st.sampled_from([(0.1, 2.0), 5.0]),
)
erasing = step(
    "RandomErasing",
    p=p,
    scale=st.sampled_from([(0.02, 0.33), (0.9, 1.0)]),
    value=st.sampled_from([0, 7.5, (1, 2, 3), "random"]),
)


def pad(fill=fills, margin=margin):
    return step(
        "Pad",
        padding=margin | st.tuples(margin, margin) | st.tuples(*[margin] * 4),
        fill=fill,
        padding_mode=padding_modes,
    )


def warps(*modes, fill=fills, degrees=degrees, expand=(False, True)):
    shared = {
        "degrees": degrees,
        "interpolation": st.sampled_from(modes),
        "fill": fill,
        "center": centers,
    }
    return step("RandomRotation", expand=st.sampled_from(expand), **shared) | step(
        "RandomAffine",
        translate=st.sampled_from([None, (0.1, 0.3), (1, 1)]),
        scale=st.sampled_from([None, (0.5, 1.5), (1.5, 1.5)]),
        shear=st.sampled_from([None, 20, (-5, 10, -30, 0)]),
        **shared,
    )


def automatic(*modes, fill=fills):
    shared = {"interpolation": st.sampled_from(modes), "fill": st.none() | fill}
    return st.one_of(
        step("RandAugment", num_ops=st.integers(0, 4), magnitude=st.integers(0, 30), **shared),
        step("TrivialAugmentWide", num_magnitude_bins=st.sampled_from([5, 31]), **shared),
        step("AutoAugment", policy=st.sampled_from(AutoAugmentPolicy), **shared),
    )


def make(library, pair):
    return getattr(library, pair[0])(**pair[1])


def gaps(ours, theirs):
    """The difference of each value, in levels."""
    assert type(ours) is type(theirs)
    if isinstance(ours, Image.Image):
        assert ours.mode == theirs.mode
        ours, theirs = (torch.from_numpy(np.array(image)) for image in (ours, theirs))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return (
        (ours.double() - theirs.double()).abs() * (255 if ours.is_floating_point() else 1)
    ).numpy()


def gaps_under_one_seed(ours, theirs, image, seed):
    """Also checks that both leave torch's and Python's generators in the same state."""
    results, states = [], []
    for transform in (ours, theirs):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        results.append(transform(image))
        states.append((torch.rand(1).item(), random.random()))
    assert states[0] == states[1]
    return gaps(*results)


def noise(width, height, seed=0):
    """Colours of every kind, in a range that autocontrast and equalize have to change."""
    values = np.random.default_rng(seed).integers(seed % 40, 256 - seed % 30, (height, width, 3))
    return Image.fromarray(values.astype(np.uint8))
