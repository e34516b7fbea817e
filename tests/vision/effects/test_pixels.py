import numpy as np
import pytest
from PIL import Image

from tests.vision.augmentations import noise
from threadloader.vision.effects import kinds, pillow

pixels = pytest.importorskip("threadloader.vision.effects.pixels")


def gaps(effect, image):
    ours = pixels.apply(effect, np.asarray(image), on_tensor=False)
    return np.abs(ours.astype(int) - np.asarray(pillow.apply(effect, image)))


@pytest.mark.parametrize("turns", [0, 0.07, -0.31])
def test_hue_over_a_million_colours(turns):
    found = gaps(kinds.Hue(turns), noise(1000, 1000))
    assert found.max() <= 1
    assert found.mean() < 1e-4


@pytest.mark.parametrize(
    "effect", [kinds.Gray(3), kinds.Saturation(1.27), kinds.Saturation(0.1), kinds.Sharpness(1.9)]
)
def test_rounding_is_pillows_over_a_million_colours(effect):
    assert not gaps(effect, noise(1000, 1000)).any()


def test_a_blend_is_pillows_for_every_pair_of_levels():
    levels, bases = np.mgrid[:256, :256].astype(np.uint8)
    rng = np.random.default_rng(0)
    for factor in [*rng.uniform(0, 2.2, 600), *np.arange(0, 2.2, 0.03)]:
        theirs = np.asarray(Image.blend(Image.fromarray(bases), Image.fromarray(levels), factor))
        assert np.array_equal(pixels._blend(levels, bases, factor), theirs)
        base = int(rng.integers(256))
        assert np.array_equal(pixels._blend(levels, base, factor)[:, 0], theirs[:, base])


@pytest.mark.parametrize("threshold", [-3, 0, 0.5, 255, 256, 1000])
def test_a_threshold_at_or_past_the_ends(threshold):
    assert not gaps(kinds.Solarize(threshold), noise(40, 40)).any()


@pytest.mark.parametrize("effect", [kinds.AutoContrast(), kinds.Equalize(), kinds.Hue(0.2)])
@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (9, 200, 77)])
def test_a_flat_image(effect, colour):
    assert not gaps(effect, Image.new("RGB", (30, 30), colour)).any()


@pytest.mark.parametrize("size", [(40_000, 2), (2, 40_000)])
def test_a_side_too_long_for_opencvs_coordinates(size):
    assert gaps(kinds.Hue(0.2), noise(*size)).max() <= 1
