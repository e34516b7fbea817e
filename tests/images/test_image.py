"""Files as they come, on both paths: whole batches, and one sample at a time."""

import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps
from torchvision import transforms as v1

from tests.images.recipes import seeded
from tests.images.rendering import (
    crop_in_batch,
    crop_per_sample,
    needs_format,
    needs_kernel,
    orientation_tag,
    part_of,
    random_crops,
)
from tests.pictures import assert_same_pixels, encode, picture, pillow_decode, train_recipe
from threadloader import fuse
from threadloader.images import decoding
from threadloader.transforms.operations import Crop

pytestmark = [needs_kernel, pytest.mark.filterwarnings("error")]

both_paths = pytest.mark.parametrize("crop_of", [crop_in_batch, crop_per_sample])
folders = pytest.mark.parametrize(
    "folder", ["derived", "exif-orientation", "libjpeg-turbo", "pillow", "pngsuite"]
)


def by_pillow(data, upright=False):
    """Pillow's pixels but for the departures that the docs state. None where it refuses."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data))
            if image.format == "JPEG":
                image.decodermaxblock = len(data)  # or it fails on large arithmetic-coded files
            image.load()
            image = ImageOps.exif_transpose(image) if upright and image.format != "TIFF" else image
            if image.mode.startswith("I"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError):
        return None


def assert_as_pillow(crop_of, source, expected, crops, **options):
    """`crops` is a count, and `expected` None for a file that must be refused."""
    for crop in random_crops(expected.size if expected else (8, 8), crops):
        if expected is None:
            with pytest.raises(OSError, match="cannot load"):
                crop_of(source, crop, **options)
        else:
            ours = crop_of(source, crop, **options)
            assert np.array_equal(ours, part_of(expected, crop)), (source[-40:], crop)


@folders
@both_paths
def test_every_real_file_under_many_crops(shared_data, folder, crop_of):
    paths = sorted(shared_data(f"images/{folder}").iterdir())
    expected = [by_pillow(path.read_bytes()) for path in paths]
    assert sum(map(bool, expected)) >= len(paths) / 2
    for path, image in zip(paths, expected, strict=True):
        assert_as_pillow(crop_of, str(path), image, 2 if folder == "pngsuite" else 10)


@folders
def test_every_real_file_upright(shared_data, folder):
    for path in sorted(shared_data(f"images/{folder}").iterdir()):
        expected = by_pillow(path.read_bytes(), upright=True)
        assert_as_pillow(crop_per_sample, str(path), expected, 2, exif_orientation=True)


@pytest.mark.parametrize("tolerant", [False, True], ids=["strict", "LOAD_TRUNCATED_IMAGES"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"progressive": True},
        {"restart_marker_blocks": 1, "subsampling": 0},
        {"exif": orientation_tag(1) + encode(picture(2, 2))},  # a thumbnail has an end marker too
        {"format": "PNG"},
        {"format": "GIF"},
    ],
    ids=["baseline", "progressive", "restarts", "thumbnail", "png", "gif"],
)
def test_a_cut_at_any_byte_gets_pillows_verdict_under_any_crop(options, tolerant, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerant)
    size = (8, 8) if "format" in options else (20, 36)
    whole, accepted = encode(picture(*size), quality=30, **options), 0
    crops = [Crop(0, 0, 2, 2), Crop(0, 0, *size)]
    for cut in range(len(whole)):
        expected = by_pillow(whole[:cut])
        accepted += bool(expected)
        # The slower path gets every fifth cut.
        for crop_of in [crop_in_batch] + [crop_per_sample] * (cut % 5 == 0):
            for crop in crops:
                if expected:
                    assert np.array_equal(crop_of(whole[:cut], crop), part_of(expected, crop))
                else:
                    with pytest.raises(OSError, match="cannot load"):
                        crop_of(whole[:cut], crop)
    assert accepted > 50 if tolerant else accepted < 25


@both_paths
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_pixel_limit_is_pillows_setting(crop_of, format, monkeypatch):
    data = encode(picture(30, 20), format)
    expected = pillow_decode(data)
    for limit in (300, None):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        assert_as_pillow(crop_of, data, expected, 0)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 299)
    with pytest.raises(Image.DecompressionBombError, match="598 pixels"):
        crop_of(data, Crop(0, 0, 1, 1))


def tagged(format, orientation):
    """A file, its pixels as stored, and those pixels upright by the definition of the tag."""
    needs_format(format)
    stored = pillow_decode(encode(picture(45, 30), format))
    rows = np.asarray(stored)
    rows = rows.transpose(1, 0, 2) if orientation > 4 else rows
    rows = rows[:, ::-1] if orientation in (2, 3, 6, 7) else rows
    rows = rows[::-1] if orientation in (3, 4, 7, 8) else rows
    data = encode(picture(45, 30), format, exif=orientation_tag(orientation))
    return data, stored, Image.fromarray(rows)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_orientation_applies_once_and_only_with_the_switch(format, orientation):
    data, stored, upright = tagged(format, orientation)
    assert_as_pillow(crop_per_sample, data, upright, 4, exif_orientation=True)
    for crop_of in (crop_in_batch, crop_per_sample):  # Pillow turns a TIFF unasked
        assert_as_pillow(crop_of, data, upright if format == "TIFF" else stored, 1)

    steps = [v1.CenterCrop(28), ImageOps.exif_transpose, v1.PILToTensor()]
    for transform in (train_recipe(v1), v1.Compose(steps), v1.Compose(steps[1:])):
        fused = pickle.loads(pickle.dumps(fuse(transform, exif_orientation=True)))
        for source in (data, pillow_decode(data)):
            assert_same_pixels(seeded(fused, source)[0], seeded(transform, upright)[0])


def test_a_turned_jpeg_is_still_decoded_by_the_kernel(monkeypatch):
    data, _, upright = tagged("JPEG", 6)
    monkeypatch.delattr(decoding, "decode")
    assert_as_pillow(crop_per_sample, data, upright, 2, exif_orientation=True)


def test_a_turned_jpeg_that_the_kernel_gives_up_on_is_turned_once(monkeypatch):
    data, _, upright = tagged("JPEG", 6)
    monkeypatch.setattr("threadloader.images.kernel.jpeg_size", lambda data: (45, 30))
    with_junk = data.replace(b"\xff\xdb", b"junk\xff\xdb", 1)
    assert_as_pillow(crop_per_sample, with_junk, upright, 2, exif_orientation=True)


def test_the_switch_survives_inside_another_transform():
    data, _, upright = tagged("JPEG", 8)
    outer = fuse(v1.Compose([fuse(v1.CenterCrop(20), exif_orientation=True), v1.PILToTensor()]))
    assert torch.equal(outer(data), v1.PILToTensor()(v1.CenterCrop(20)(upright)))


@pytest.mark.parametrize("orientation", [1, 6])
def test_reduced_decode_changes_large_jpegs_slightly_and_nothing_else(orientation):
    def difference(size, format):
        image = picture(40, 30).resize(size)
        data = encode(image, format, exif=orientation_tag(orientation))
        transform = v1.Compose([v1.Resize(36), v1.CenterCrop(32), v1.PILToTensor()])
        full = fuse(transform, exif_orientation=True)(data)
        reduced = fuse(transform, exif_orientation=True, reduced_decode=True)(data)
        return (full.float() - reduced).abs().mean()

    assert 0 < difference((800, 600), "JPEG") < 2
    assert difference((160, 120), "JPEG") == difference((800, 600), "PNG") == 0
