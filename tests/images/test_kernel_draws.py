"""Programs that leave sizes and random parameters to the kernel, against torchvision."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.images import recipes
from tests.images.rendering import needs_kernel, render
from tests.pictures import RESIZE_SLACK, picture
from threadloader.images.pipeline import make_stages, size_after

pytestmark = needs_kernel

DRAWS = 3000
NEAREST = v1.InterpolationMode.NEAREST
libraries = st.sampled_from([v1, v2])
sides = st.integers(2, 120)


def program_of(transform):
    return [instruction for stage in make_stages([transform]) for instruction in stage.program()]


def in_kernel(transform, image, count=1, key=0, position=0, size=None):
    size = size or size_after(make_stages([transform]), None)
    return render([np.asarray(image)] * count, program_of(transform), size, key, position)


def in_torchvision(transform, image, count):
    torch.manual_seed(0)
    return np.stack([np.asarray(transform(image)) for _ in range(count)])


def coordinates(width, height):
    """Red and green tell where a pixel came from. Padding has no blue."""
    x, y = np.meshgrid(np.arange(width), np.arange(height))
    return Image.fromarray(np.dstack([x, y, np.full_like(x, 255)]).astype(np.uint8))


def features(batch):
    """Numbers per sample that reveal its parameters, alone and together."""
    (left, top), (right, bottom) = (batch[:, end, end, :2].T.astype(int) for end in (0, -1))
    width, height = right - left, bottom - top
    return {
        **{"left": left, "top": top, "right": right, "bottom": bottom},
        **{"width": width, "height": height, "area": width * height, "slant": width - height},
        **{"diagonal": left + top, "place by size": left * width},
        "padding": (batch[..., 2] == 0).sum((1, 2)),
    }


def differing_features(ours, theirs, significance=1e-4):
    """By the two-sample Kolmogorov-Smirnov test."""
    limit = math.sqrt(-math.log(significance / 2) / 2 * (1 / len(ours) + 1 / len(theirs)))

    def distance(*samples):
        values = np.union1d(*samples)
        one, two = (np.searchsorted(np.sort(each), values, "right") / len(each) for each in samples)
        return abs(one - two).max()

    ours, theirs = features(ours), features(theirs)
    return [name for name in ours if distance(ours[name], theirs[name]) > limit]


def resized_crop(**settings):
    # Enlarging by the nearest pixel keeps the corners of the crop.
    return v1.RandomResizedCrop(64, interpolation=NEAREST, **settings)


@pytest.mark.parametrize(
    "transform, size",
    [
        (resized_crop(), (60, 45)),
        (resized_crop(scale=(0.2, 0.5), ratio=(0.5, 3)), (40, 60)),
        (resized_crop(), (63, 8)),  # about half of these end in the fallback
        (resized_crop(scale=(0.7, 1)), (35, 60)),
        (v1.RandomCrop((10, 14)), (30, 21)),
        (v1.RandomCrop(12, padding=(1, 2, 3, 4)), (12, 12)),
        (v1.RandomCrop(20, padding=2, pad_if_needed=True, padding_mode="reflect"), (13, 25)),
        (v2.RandomCrop(20, padding=2, pad_if_needed=True), (13, 11)),
        (v1.Compose([v1.RandomHorizontalFlip(), v1.RandomVerticalFlip(0.2)]), (5, 4)),
        (v1.Compose([resized_crop(), v1.RandomHorizontalFlip(0.7)]), (50, 50)),
    ],
)
def test_parameters_have_torchvisions_distribution(transform, size):
    image = coordinates(*size)
    theirs = in_torchvision(transform, image, DRAWS)
    ours = in_kernel(transform, image, DRAWS, key=7, size=theirs.shape[2:0:-1])
    assert differing_features(ours, theirs) == []


def test_the_comparison_notices_a_slightly_wrong_parameter():
    image = coordinates(60, 45)
    theirs = in_torchvision(resized_crop(), image, DRAWS)
    for wrong in (resized_crop(scale=(0.16, 1)), resized_crop(ratio=(0.85, 4 / 3))):
        assert differing_features(in_kernel(wrong, image, DRAWS), theirs)


def test_keys_draw_as_evenly_as_positions():
    image, crop = coordinates(60, 45), resized_crop()
    sources, program = [np.asarray(image)], program_of(crop)
    by_key = np.concatenate([render(sources, program, (64, 64), key) for key in range(DRAWS)])
    assert differing_features(by_key, in_kernel(crop, image, DRAWS)) == []


def test_draws_depend_on_key_and_position_alone():
    image, crop = coordinates(250, 250), v1.Compose([v1.RandomCrop(2)])
    whole = in_kernel(crop, image, 1000, key=5)
    assert np.array_equal(in_kernel(crop, image, 10, key=5, position=990), whole[990:])
    places = whole[:, 0, 0, :2]
    assert len(np.unique(places, axis=0)) > 980
    # Neither another key nor a shift of the positions may bring the same or related draws.
    for key, position in [(5, 1), (6, 0), (6, 1), (4, 1), (5 + 2**32, 0), (5, 2**32), (2**63, 0)]:
        others = in_kernel(crop, image, 1000, key, position)[:, 0, 0, :2]
        assert abs(np.corrcoef(places.T, others.T)[:2, 2:]).max() < 0.13


@settings(max_examples=100)
@given(sides, sides, st.sampled_from([(3 / 4, 4 / 3), (1.5, 2), (0.3, 0.4)]))
def test_the_fallback_of_random_resized_crop(width, height, ratio):
    crop, image = v1.RandomResizedCrop(9, (4, 5), ratio, NEAREST), picture(width, height)
    assert np.array_equal(in_kernel(crop, image)[0], crop(image))


@settings(max_examples=200)
@given(libraries, st.lists(recipes.fixed_moves, min_size=1, max_size=3), sides, sides)
def test_resize_and_center_crop_give_torchvisions_pixels(library, moves, width, height):
    transform, image = recipes.build(library, moves), picture(width, height)
    try:
        theirs = transform(image)
    except ValueError:
        with pytest.raises(ValueError, match="zero"):
            in_kernel(transform, image, size=(1, 1))
        return
    ours = in_kernel(transform, image, size=theirs.size)[0].astype(int)
    assert abs(ours - theirs).max() <= RESIZE_SLACK * recipes.resizes(moves)


@settings(max_examples=40)
@given(
    libraries,
    st.tuples(*[st.integers(1, 7)] * 4),
    st.none() | st.tuples(*[st.integers(0, 2)] * 4),
    recipes.padding_modes,
)
def test_pad_if_needed_reaches_exactly_torchvisions_crops(library, sizes, padding, border):
    crop = library.RandomCrop(sizes[2:], padding, True, (9, 80, 200), border)
    image = picture(*sizes[:2])
    ours = {each.tobytes() for each in in_kernel(crop, image, 2000)}
    assert ours == {each.tobytes() for each in in_torchvision(crop, image, 12 * len(ours) + 20)}
