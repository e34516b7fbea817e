"""The kernel's unfiltering against Pillow, and a fuzz of its part in reading a PNG."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.fuzzing import mutate, rounds
from tests.images.rendering import needs_kernel, part_of, random_crops, render
from threadloader.images import hooks, kernel
from threadloader.images.local import BY_KERNEL, reporting
from threadloader.images.program import Opcode

pytestmark = [needs_kernel, pytest.mark.filterwarnings("ignore")]

COLOUR_TYPES = {"L": (0, 1), "RGB": (2, 3), "P": (3, 1), "RGBA": (6, 4)}


def chunk(name, data):
    return struct.pack(">I4s", len(data), name) + data + zlib.crc32(name + data).to_bytes(4)


def random_rows(rng, width, height, channels):
    """Any bytes are a picture. Small ones bring the predictors' ties."""
    rows = rng.integers(0, rng.choice([3, 256]), (height, 1 + width * channels), dtype=np.uint8)
    rows[:, 0] = rng.integers(rng.choice([0, 2]), 5, height)
    return rows


def png_of(rows, width, mode, chunk_bytes=50, after=b""):
    header = struct.pack(">IIBBBBB", width, len(rows), 8, COLOUR_TYPES[mode][0], 0, 0, 0)
    palette = chunk(b"PLTE", bytes(range(255, 15, -1))) * (mode == "P")  # of only 80 colours
    data = zlib.compress(rows.tobytes())
    pieces = (data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes))
    body = b"".join(chunk(b"IDAT", each) for each in pieces)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + palette + body + after + chunk(b"IEND", b"")
    )


@settings(max_examples=150)
@given(st.sampled_from(["L", "RGB", "RGBA"]), *[st.integers(1, 40)] * 2, st.integers(0, 999))
def test_every_crop_of_every_filter(mode, width, height, seed):
    channels = COLOUR_TYPES[mode][1]
    rows = random_rows(np.random.default_rng(seed), width, height, channels)
    theirs = Image.open(io.BytesIO(png_of(rows, width, mode)))
    source = kernel.Scanlines(rows.ravel().copy(), width, channels)  # whose end a sanitizer guards
    assert source.to_array().tobytes() == theirs.tobytes()
    for crop in random_crops((width, height), 5, seed):
        (ours,) = render([source], [(Opcode.CROP, *crop)], crop[2:])
        assert np.array_equal(ours, part_of(theirs.convert("RGB"), crop))


def observe(source):
    """What a dataset can learn from a file, or the error."""
    try:
        with Image.open(source if isinstance(source, str) else io.BytesIO(source)) as file:
            if max(file.size) > 3000:
                return file.size
            small = file.crop((0, 1, file.width, file.height + 2)).resize((9, 7), 0).transpose(0)
            views = file.convert("RGB"), small, small.convert("RGB"), file
            return [(x.mode, x.tobytes(), x.getpalette(), repr(x.info)) for x in views]
    except Exception as error:
        return type(error), str(error).partition("<")[0]


def count_by_the_kernel(sources):
    with reporting() as report:
        for source in sources:
            expected = observe(source)
            with hooks.deferred_images():
                assert observe(source) == expected, source
    return report[BY_KERNEL]


def test_pngsuite(shared_data):
    assert count_by_the_kernel(map(str, sorted(shared_data("images/pngsuite").iterdir()))) > 30


def test_damaged_files_get_pillows_verdict():
    def files():
        for rng in rounds(1500):
            mode, (width, height) = rng.choice([*COLOUR_TYPES]), rng.integers(1, 12, 2)
            rows = random_rows(rng, width, height, COLOUR_TYPES[mode][1])
            if rng.integers(6) == 0:
                rows = rng.choice([np.delete, lambda x, at, _: x + 5, np.roll])(rows, -1, 0)
            after = chunk(
                *[(b"tEXt", b"a\0b"), (b"tRNS", bytes(6)), (b"IDAT", b"")][rng.integers(3)]
            )
            data = png_of(rows, width, mode, rng.choice([7, 999]), after * rng.integers(2))
            yield mutate(data, rng) if rng.integers(4) else data

    assert count_by_the_kernel(files()) > 300


def test_chunks_are_joined_within_any_bytes():
    whole = b"".join(chunk(b"IDAT", bytes([size]) * size) for size in (3, 0, 9))
    assert bytes(kernel.join_png_chunks(whole, 0)[0]) == b"\3" * 3 + b"\t" * 9
    for rng in rounds(2000):
        data = np.frombuffer(mutate(whole, rng), np.uint8).copy()
        start = int(rng.choice([0, 0, 0, 15, len(data), 1 << 40]))
        joined, end = kernel.join_png_chunks(data, start)
        assert len(joined) <= end - start and end <= max(len(data) - 4, start)


@pytest.mark.parametrize(
    "source", [(b"", 1, 1), (bytes(5), 1, 3), (bytes(3), 1, 2), (bytes(1), 0, 1), (bytes(2), 1)]
)
def test_wrong_scanlines_are_refused(source):
    with pytest.raises((TypeError, ValueError)):
        render([source], [], (1, 1))
    with pytest.raises((TypeError, ValueError)):
        kernel._kernel.unfilter(source, np.empty(1, np.uint8))
