import numpy as np
import pytest
from PIL import Image

from tests.images.augmentations import noise
from tests.images.rendering import needs_kernel
from tests.pictures import RESIZE_SLACK
from threadloader.images import effects as deferred
from threadloader.images.image import DeferredImage
from threadloader.transforms.effects import kinds, pillow
from threadloader.transforms.operations import InterpolationMode

pytestmark = needs_kernel

filters = pytest.mark.parametrize(
    "mode", [*map(InterpolationMode, ["nearest", "bilinear", "bicubic"])]
)


def assert_as_pillow(effect, image):
    ours = deferred.apply(effect, DeferredImage.copy_of(image), on_tensor=False).to_array()
    gaps = np.abs(ours.astype(int) - np.asarray(pillow.apply(effect, image)))
    assert gaps.max() <= RESIZE_SLACK * isinstance(effect, kinds.Sharpness)


@pytest.mark.parametrize(
    "effect", [kinds.Gray(3), kinds.Saturation(1.27), kinds.Saturation(0.1), kinds.Sharpness(1.9)]
)
def test_rounding_is_pillows_over_a_million_colours(effect):
    assert_as_pillow(effect, noise(1000, 1000))


@pytest.mark.parametrize("threshold", [-3, 0, 0.5, 255, 256, 1000])
def test_a_threshold_at_or_past_the_ends(threshold):
    assert_as_pillow(kinds.Solarize(threshold), noise(40, 40))


@pytest.mark.parametrize("effect", [kinds.AutoContrast(), kinds.Equalize(), kinds.Hue(0.2)])
@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (9, 200, 77)])
def test_a_flat_image(effect, colour):
    assert_as_pillow(effect, Image.new("RGB", (30, 30), colour))


@filters
@pytest.mark.parametrize("size", [(500, 400), (40_000, 2), (2, 40_000)])
def test_a_turn_of_a_large_image(size, mode):
    assert_as_pillow(kinds.Rotate(mode, (1, 2, 3), 17.0), noise(*size))


@filters
@pytest.mark.parametrize("shift", [(0, 0), (-9, 4), (20, 0), (0, -15), (-50, 60)])
def test_a_whole_shift(shift, mode):
    assert_as_pillow(kinds.Warp(mode, 9, shift=shift), noise(20, 15))
