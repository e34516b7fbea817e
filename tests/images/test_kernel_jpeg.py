"""The kernel's own decoder: a part of a file must equal that part of Pillow's whole."""

import io
import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, UnidentifiedImageError

from tests.fuzzing import mutate, rounds
from tests.images.rendering import (
    END_OF_IMAGE,
    SAMPLINGS,
    START_OF_SCAN,
    crop_in_batch,
    needs_kernel,
    part_of,
    random_crops,
    render,
    sampled_jpeg,
    with_scans,
    with_size,
)
from tests.pictures import RESIZE_SLACK, encode, picture, pillow_decode
from threadloader.images import decoding, kernel
from threadloader.images.instructions import resize_filter
from threadloader.images.program import Opcode
from threadloader.transforms.operations import Crop, Flip, Padding, Resample

pytestmark = needs_kernel

sides = st.integers(1, 110)
seeds = st.integers(0, 999)


@pytest.fixture(autouse=True)
def no_help_from_pillow(monkeypatch):
    """Otherwise a file that the kernel declined would be compared with itself."""

    def refuse(data, name):
        raise AssertionError("the kernel declined the file")

    monkeypatch.setattr(decoding, "decode", refuse)


def assert_crops_equal_pillows(data, seed=0, count=8):
    whole = pillow_decode(data)
    assert kernel.jpeg_size(data) == whole.size
    for crop in random_crops(whole.size, count, seed):
        assert np.array_equal(crop_in_batch(data, crop), part_of(whole, crop)), crop


def test_the_kernels_own_decoder_is_in_use():
    assert kernel._kernel.own_decoder_agrees()


@pytest.mark.parametrize("sampling", SAMPLINGS)
@settings(max_examples=25)
@given(sides, sides, st.sampled_from([0, 1, 3, 7]), st.booleans(), seeds)
def test_every_sampling_and_restart_interval(sampling, width, height, restart, interleaved, seed):
    data = sampled_jpeg(width, height, SAMPLINGS[sampling], restart, interleaved, seed)
    assert_crops_equal_pillows(data, seed)


@settings(max_examples=150)
@given(sides, sides, st.sampled_from(["RGB", "L"]), st.integers(0, 2), st.booleans(), seeds)
def test_baseline_and_progressive_files(width, height, mode, chroma, progressive, seed):
    image = picture(width, height, seed).convert(mode)
    options = {"quality": 5 + seed % 96, "restart_marker_blocks": seed % 4}
    data = encode(image, subsampling=chroma, progressive=progressive, **options)
    assert_crops_equal_pillows(data, seed)


@pytest.mark.parametrize("sampling", ["420", "422", "440"])
def test_every_start_and_end_of_a_crop(sampling):
    data = sampled_jpeg(53, 53, SAMPLINGS[sampling])
    whole = pillow_decode(data)
    for start in range(53):
        for length in range(1, 54 - start):
            crop = Crop(start, start, length, length)
            assert np.array_equal(crop_in_batch(data, crop), part_of(whole, crop)), crop


def test_every_pair_of_chroma_levels():
    """Flat blocks at the best quality come out of the inverse DCT as they went in."""
    cb, cr = np.mgrid[:256, :256].astype(np.uint8)
    flat = np.dstack([(cb * 7 + cr * 13) // 2 + 64, cb, cr]).repeat(8, 0).repeat(8, 1)
    image = Image.frombytes("YCbCr", (2048, 2048), flat.tobytes())
    assert_crops_equal_pillows(encode(image, quality=100, subsampling=0), count=0)


@pytest.mark.parametrize("step", [40, 90, 255])
@pytest.mark.parametrize("chroma", [0, 2])
def test_coefficients_that_overflow_give_libjpegs_pixels(step, chroma, monkeypatch):
    data = encode(picture(90, 80), quality=100, subsampling=chroma)
    data = re.sub(rb"\x01{64}(?=\xff)", bytes([step]) * 64, data)  # the quantisation tables
    ours = crop_in_batch(data, Crop(0, 0, 90, 80))
    monkeypatch.setattr(kernel, "INSTRUCTION_SET", "scalar")
    assert np.array_equal(ours, crop_in_batch(data, Crop(0, 0, 90, 80)))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("chroma", range(3))
def test_a_cut_file_that_was_closed_again_looks_the_same_under_any_crop(chroma, progressive):
    """Pillow accepts these too. How libjpeg smooths the missing scans varies with its version."""
    data = encode(picture(90, 80), subsampling=chroma, progressive=progressive)
    first_scan = data.index(START_OF_SCAN) + 20
    mended = [data[:cut] + END_OF_IMAGE for cut in range(first_scan, len(data), 131)]
    accepted = list(filter(kernel.jpeg_size, mended))
    assert len(accepted) > len(mended) / 2
    for seed, file in enumerate(accepted):
        whole = crop_in_batch(file, Crop(0, 0, 90, 80))
        assert progressive or np.array_equal(whole, pillow_decode(file))
        for crop in random_crops((90, 80), 5, seed):
            assert np.array_equal(crop_in_batch(file, crop), part_of(whole, crop)), (seed, crop)


def test_declines_what_is_not_a_whole_ordinary_jpeg():
    baseline, progressive = encode(picture(30, 30)), encode(picture(30, 30), progressive=True)
    assert kernel.jpeg_size(with_scans(progressive, decoding.MAX_SCANS)) == (30, 30)
    declined = [
        encode(picture(30, 30), "PNG"),
        encode(picture(30, 30).convert("CMYK")),
        with_size(baseline, 14_000, 14_000),
        with_scans(progressive, decoding.MAX_SCANS + 1),
        *(whole[:cut] for whole in (baseline, progressive) for cut in range(len(whole))),
    ]
    assert not any(map(kernel.jpeg_size, declined))


def drafted(data, divisor):
    image = Image.open(io.BytesIO(data))
    width, height = image.size
    image.draft(None, (width // divisor, height // divisor))
    assert image.size == (-(-width // divisor), -(-height // divisor))
    return image.convert("RGB")


def instruction(operation):
    if type(operation) is Resample:
        return Opcode.RESIZE, *operation[:2], *resize_filter(operation.interpolation, False)
    code = {Crop: Opcode.CROP, Padding: Opcode.PAD, Flip: Opcode.FLIP}.get(type(operation))
    return operation if code is None else (code, *operation[:4])


def render_reduced(data, operations, size, reduced_decode=True):
    return render([data], [*map(instruction, operations)], size, reduced_decode=reduced_decode)[
        0
    ].astype(int)


@pytest.mark.parametrize("divisor", [2, 4, 8])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_reduced_crop_equals_that_crop_of_pillows_draft(sampling, divisor):
    data = sampled_jpeg(251, 243, SAMPLINGS[sampling], restart=divisor % 4)
    small = drafted(data, divisor)
    for crop in random_crops((251 // divisor, 243 // divisor), 40):
        # A square, for which the order of Pillow's passes is the same at either scale.
        if (side := min(crop[2:])) >= 2:
            crop, resize = Crop(*crop[:2], side, side), Resample(side // 2, side // 2, "bilinear")
            large_crop = Crop(*(divisor * number for number in crop))
            ours = render_reduced(data, [large_crop, resize], resize[:2])
            assert abs(ours - resize.apply(crop.apply(small))).max() <= RESIZE_SLACK, crop


@settings(max_examples=150)
@given(
    st.tuples(st.integers(150, 400), st.integers(150, 400)),
    st.lists(st.sampled_from(["crop", "mirror", "flip", "transpose"]), max_size=4),
    st.tuples(st.integers(4, 20), st.integers(4, 20)),
    st.sampled_from(["bilinear", "bicubic"]),
    seeds,
)
def test_a_reduced_decode_does_not_shift_the_picture(size, moves, result, filter, seed):
    # Waves as steep as the result can hold, in which a shift by a twentieth of its pixel shows.
    phases = np.meshgrid(*(np.linspace(0, min(result) * np.pi / 2, side) for side in size))
    waves = 128 + 120 * np.sin(np.dstack([*phases, phases[0] * 0]))
    data = encode(Image.fromarray(waves.astype(np.uint8)), quality=98, subsampling=0)
    rng, operations = np.random.default_rng(seed), []
    for move in moves:
        if move == "crop":
            left, top, right, bottom = rng.integers(0, 9, 4).tolist()
            operations.append(Crop(left, top, size[0] - left - right, size[1] - top - bottom))
            size = operations[-1][2:]
        elif move == "transpose":
            operations.append((Opcode.TRANSPOSE,))
            size = size[::-1]
        else:
            operations.append(Flip(move == "flip"))
    operations.append(Resample(*result, filter))
    full, reduced = (render_reduced(data, operations, result, each) for each in (False, True))
    assert abs(full - reduced)[1:-1, 1:-1].max() <= 6  # that shift would give 9


@pytest.mark.parametrize(
    "operations",
    [
        [Resample(51, 20, "bilinear")],
        [Resample(20, 20, "nearest")],
        [Resample(20, 200, "bilinear"), Resample(20, 20, "nearest")],
        [Crop(9, 9, 20, 20)],
        [Padding(3, 3, 3, 3), Resample(20, 20, "bilinear")],
    ],
    ids=["under-fourfold", "nearest", "nearest-second", "no-resize", "padded-first"],
)
def test_decodes_in_full_where_reducing_would_show(operations):
    data, size = encode(picture(200, 200)), operations[-1].size_after(None)
    full = render_reduced(data, operations, size, reduced_decode=False)
    assert np.array_equal(render_reduced(data, operations, size), full)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("chroma", range(3))
def test_a_progressive_file_is_decoded_whole_only_to_pillows_pixels(mode, chroma):
    whole = encode(picture(61, 47).convert(mode), subsampling=chroma, progressive=True)
    assert kernel.decode_progressive(whole, (61, 47), mode) is not None
    assert kernel.decode_progressive(whole, (60, 47), mode) is None
    lacking = whole[: whole.rindex(b"\xff\xda")] + b"\xff\xd9"
    assert kernel.decode_progressive(lacking, (61, 47), mode) is None
    for rng in rounds(500):
        data = mutate(whole, rng)
        size = kernel.jpeg_size(data)
        if size == (61, 47) and (out := kernel.decode_progressive(data, size, mode)) is not None:
            with suppress(UnidentifiedImageError):  # a header that Pillow refuses never gets here
                theirs = np.asarray(Image.open(io.BytesIO(data)))
                assert np.array_equal(out[..., :3] if mode == "RGB" else out, theirs)
