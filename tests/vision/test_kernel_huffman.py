"""The kernel unpacks coefficients itself, and leaves damaged data to libjpeg."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.pictures import encode, picture, pillow_decode
from tests.vision.rendering import (
    END_OF_IMAGE,
    START_OF_SCAN,
    crop_in_batch,
    needs_kernel,
    part_of,
    random_crops,
)
from threadloader.vision import kernel

pytestmark = needs_kernel


def assert_as_pillow(data, seed):
    whole = pillow_decode(data)
    assert kernel.jpeg_size(data) == whole.size
    for crop in random_crops(whole.size, 4, seed):
        assert np.array_equal(crop_in_batch(data, crop), part_of(whole, crop)), crop


def textures(rng):
    """Blocks that are full to the last coefficient, empty, or have only that one."""
    wave = np.cos((np.arange(96) % 8 + 0.5) * 7 * np.pi / 8)
    return {
        "noise": rng.integers(0, 256, (96, 96, 3)),
        "extremes": rng.integers(0, 2, (96, 96, 3)) * 255,
        "faint noise": rng.integers(126, 130, (96, 96, 3)),
        "flat": np.full((96, 96, 3), 77),
        "finest wave": (128 + 120 * np.outer(wave, wave))[..., None].repeat(3, 2),
        "specks": (rng.random((96, 96, 3)) < 0.01) * 255,
    }


@pytest.mark.parametrize("texture", textures(np.random.default_rng(0)))
@settings(max_examples=20)
@given(st.sampled_from([3, 50, 90, 100]), st.booleans(), st.integers(0, 2), st.integers(0, 99))
def test_long_codes_long_runs_and_full_blocks(texture, quality, optimize, chroma, seed):
    image = Image.fromarray(textures(np.random.default_rng(seed))[texture].astype(np.uint8))
    assert_as_pillow(encode(image, quality=quality, optimize=optimize, subsampling=chroma), seed)


DAMAGE = {
    "a code that no table has": lambda data, at: data[:at] + b"\xff\0" * 4 + data[at:],
    "lost bytes": lambda data, at: data[:at] + data[at + 40 :],
    "an early end": lambda data, at: data[:at] + END_OF_IMAGE,
    "a stray restart marker": lambda data, at: data[:at] + b"\xff\xd5" + data[at:],
    "fill bytes before markers": lambda data, at: data.replace(b"\xff\xd1", b"\xff\xff\xd1"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("restart", [0, 5])
def test_damaged_data_looks_as_it_does_in_pillow(damage, restart):
    data = encode(picture(96, 96), quality=90, restart_marker_blocks=restart)
    files = [
        DAMAGE[damage](data, at) for at in range(data.index(START_OF_SCAN) + 20, len(data), 97)
    ]
    accepted = list(filter(kernel.jpeg_size, files))
    assert len(accepted) > len(files) / 2
    for seed, file in enumerate(accepted):
        assert_as_pillow(file, seed)
