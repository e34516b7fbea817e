import io
import struct
import warnings
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from tests.fuzzing import mutate, rounds
from tests.images.rendering import (
    START_OF_SCAN,
    needs_format,
    orientation_tag,
    segment,
    with_scans,
    with_size,
)
from tests.pictures import encode, picture, pillow_decode
from threadloader.images import decoding
from threadloader.images.decoding import MAX_SCANS, decode

RAMP = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)


def grey_of(image):
    red, green, blue = np.asarray(image).transpose(2, 0, 1)
    assert np.array_equal(red, green) and np.array_equal(red, blue)
    return red


@pytest.mark.parametrize(
    "data",
    [
        encode(Image.fromarray(RAMP), "PNG"),
        encode(Image.fromarray(RAMP), "TIFF"),
        encode(Image.frombytes("I;16B", (256, 256), RAMP.astype(">u2").tobytes()), "TIFF"),
        b"P5 256 256 65535\n" + RAMP.astype(">u2").tobytes(),
    ],
    ids=["png", "tiff", "big-endian-tiff", "pgm"],
)
def test_16_bit_grey_is_scaled(data):
    assert np.array_equal(grey_of(decode(data, "ramp")), RAMP >> 8)


def test_12_bit_grey_is_scaled_by_its_own_range():
    eight_bits = encode(Image.frombytes("L", (3, 1), bytes.fromhex("fff800")), "TIFF")
    width, bits = (struct.pack("<HHI", *tag, 1) for tag in ((256, 4), (258, 3)))
    data = eight_bits.replace(width + b"\3", width + b"\2").replace(bits + b"\x08", bits + b"\x0c")
    assert grey_of(decode(data, "two pixels")).tolist() == [[255, 128]]


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_samples_of_no_known_range_are_left_to_pillow(dtype):
    data = encode(Image.fromarray(np.array([[-5, 100, 70000]], dtype)), "TIFF")
    assert decode(data, "depths").tobytes() == pillow_decode(data).tobytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_is_silent_and_costs_no_picture(format):
    needs_format(format)
    image = picture(12, 7)
    plain = pillow_decode(encode(image, format))
    turns = {plain.tobytes(), *(plain.transpose(each).tobytes() for each in Image.Transpose)}
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "a maker's long name", 0x011A: 72.0, 0x0128: 2})
    for rng in rounds(150):
        data = encode(image, format, exif=b"Exif\0\0" + mutate(exif.tobytes()[6:], rng))
        assert decode(data, "photo").tobytes() == plain.tobytes()
        assert decode(data, "photo", exif_orientation=True).tobytes() in turns
        with suppress(OSError), warnings.catch_warnings(action="ignore"):  # old Pillow may refuse
            info = Image.open(io.BytesIO(data)).info
            assert format != "JPEG" or decoding.metadata(data).keys() == info.keys()


@pytest.mark.parametrize("orientation", [0, 9, 65535])
def test_an_orientation_out_of_range_is_ignored(orientation):
    data = encode(picture(12, 7), exif=orientation_tag(orientation))
    assert decode(data, "photo", exif_orientation=True).tobytes() == pillow_decode(data).tobytes()


@pytest.fixture
def no_pixels_may_load(monkeypatch):
    def fail(image):
        pytest.fail("memory was taken for the pixels")

    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", fail)


def png_claiming(side):
    data = encode(picture(4, 4), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [13400, 65000])
@pytest.mark.parametrize("make", [png_claiming, lambda n: with_size(encode(picture(4, 4)), n, n)])
def test_too_many_pixels_are_refused_from_the_header(make, side, no_pixels_may_load):
    message = f"vast.img: .*limit of {2 * Image.MAX_IMAGE_PIXELS} pixels.*MAX_IMAGE_PIXELS"
    with pytest.raises(Image.DecompressionBombError, match=message):
        decode(make(side), "vast.img")


@pytest.mark.parametrize(
    "disguise",
    [
        lambda data: data,
        lambda data: data[:-2],
        lambda data: data.replace(START_OF_SCAN, b"junk\xff\xff\x01" + START_OF_SCAN),
        lambda data: data[:2] + segment(0xFE, b"\xff\xd9") + data[2:],
    ],
    ids=["plain", "no-end", "junk-between-markers", "false-end-in-a-comment"],
)
def test_too_many_scans_are_refused_before_decoding(disguise, no_pixels_may_load):
    data = with_scans(encode(picture(16, 16), progressive=True), MAX_SCANS + 1)
    with pytest.raises(OSError, match=f"slow.jpg: .*more than {MAX_SCANS} scans"):
        decode(disguise(data), "slow.jpg")


def test_bytes_that_only_look_like_scans_do_not_count():
    data = with_scans(encode(picture(16, 16), progressive=True), MAX_SCANS)
    lookalikes = segment(0xDA, b"") * (MAX_SCANS + 1)
    padded = data[:2] + segment(0xFE, lookalikes) + data[2:] + lookalikes
    assert decode(padded, "photo").tobytes() == pillow_decode(data).tobytes()


@given(st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "TIFF", "PPM"]), st.integers(0, 2**32))
def test_any_damage_gives_an_image_or_an_error_with_the_name(format, seed):
    data = mutate(encode(picture(20, 15), format), np.random.default_rng(seed))
    try:
        image = decode(data, "damaged.img")
    except (OSError, Image.DecompressionBombError) as error:
        assert "cannot load damaged.img: " in str(error)
    else:
        assert image.mode == "RGB"


def test_a_decoded_image_keeps_the_files_metadata():
    data = encode(picture(8, 8), exif=orientation_tag(6), dpi=(300, 300))
    assert (
        decode(data, "photo").info == decoding.metadata(data) == Image.open(io.BytesIO(data)).info
    )
