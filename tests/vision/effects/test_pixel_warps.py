import numpy as np
import pytest
from PIL import Image

from tests.vision.augmentations import noise
from threadloader.vision.effects import kinds, pillow
from threadloader.vision.operations import InterpolationMode

pixel_warps = pytest.importorskip("threadloader.vision.effects.pixel_warps")

TURN = kinds.Rotate(InterpolationMode.BILINEAR, (1, 2, 3), 17.0)


def gaps(effect, image):
    ours = pixel_warps.warp(np.asarray(image), effect, on_tensor=False)
    return np.abs(ours.astype(int) - np.asarray(pillow.apply(effect, image)))


def test_bilinear_is_seldom_a_level_off():
    found = gaps(TURN, noise(500, 400))
    assert found.max() <= 1
    assert found.mean() < 0.01


@pytest.mark.parametrize("level", [1, 77, 255])
def test_bilinear_does_not_darken_a_flat_image(level):
    assert not gaps(TURN, Image.new("RGB", (90, 70), (level,) * 3)).any()


def test_pillow_takes_over_from_an_opencv_that_samples_coarsely(monkeypatch):
    monkeypatch.setattr(pixel_warps, "samples_finely", lambda: False)
    assert not gaps(TURN, noise(300, 200)).any()


@pytest.mark.parametrize("shift", [(0, 0), (-9, 4), (20, 0), (0, -15), (-50, 60)])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_whole_shift_is_a_copy_under_every_filter(shift, mode):
    assert not gaps(kinds.Warp(InterpolationMode(mode), 9, shift=shift), noise(20, 15)).any()
