"""The kernel unpacks coefficients itself, and leaves damaged data to libjpeg."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.images.rendering import (
    END_OF_IMAGE,
    START_OF_SCAN,
    crop_in_batch,
    needs_kernel,
    part_of,
    random_crops,
    segment,
)
from tests.pictures import encode, picture, pillow_decode
from threadloader.images import kernel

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


def random_code(symbols, rng):
    """A Huffman table of any shape, in which only the code of sixteen ones is left free."""
    lengths = [*range(1, 17)]
    while len(lengths) < len(symbols):
        short = [each for each in lengths if each < 16]
        lengths.remove(split := min(rng.choice(short, rng.integers(1, 4))))
        lengths += [split + 1] * 2
    return bytes([*np.bincount(lengths, minlength=17)[1:].tolist(), *rng.permutation(symbols)])


@pytest.mark.parametrize("seed", range(100))
def test_random_bits_under_random_tables(seed):
    """They have what no encoder writes: runs past a block's end, huge values, one-bit codes."""
    rng = np.random.default_rng(seed)
    count, largest = rng.choice([16, 20, 60, 250]), rng.choice([2, 6, 11, 16])
    symbols = rng.integers(0, rng.choice([2, 16]), count) << 4 | rng.integers(0, largest, count)
    tables = b"\x00" + random_code(np.arange(16) % 5, rng) + b"\x10" + random_code(symbols, rng)
    parts = [
        segment(0xDB, bytes([0, *[1] * 64])),
        segment(0xC0, struct.pack(">BHH", 8, 48, 48) + b"\1\1\x11\0"),
        segment(0xC4, tables),
        segment(0xDA, b"\1\1\0\0\x3f\0"),
        rng.integers(0, 255, 9000, dtype=np.uint8).tobytes(),
    ]
    assert_as_pillow(b"\xff\xd8" + b"".join(parts) + END_OF_IMAGE, seed)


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
