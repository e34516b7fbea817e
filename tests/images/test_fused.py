import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.images import recipes
from tests.images.recipes import build, seeded
from tests.loaders import assert_same
from tests.pictures import (
    MEAN,
    RESIZE_SLACK,
    STD,
    assert_same_pixels,
    encode,
    eval_recipe,
    picture,
    pillow_decode,
    train_recipe,
)
from threadloader import fuse, transforms

sides = st.integers(2, 120)


@settings(max_examples=400)
@given(
    st.sampled_from([v1, v2, transforms]),
    st.lists(recipes.moves, max_size=4),
    recipes.tones | st.just([("CenterCrop", {"size": 9})]),
    st.tuples(sides, sides, st.integers(0, 99)),
    st.integers(0, 2),
    st.booleans(),
)
def test_equals_the_transform_and_draws_as_it_does(
    library, moves, tone, shape, chroma, progressive
):
    transform = build(library, moves + tone)
    data = encode(picture(*shape), subsampling=chroma, progressive=progressive)
    fused = fuse(transform)
    assert "as written" not in repr(fused)
    theirs, their_next = seeded(transform, pillow_decode(data), shape[2])
    ours, our_next = seeded(fused, data, shape[2])
    assert_same_pixels(ours, theirs, RESIZE_SLACK * recipes.resizes(moves))
    assert our_next == their_next


def test_takes_paths_bytes_images_and_arrays(tmp_path):
    path = tmp_path / "é.jpg"
    picture(90, 60).save(path)
    image = Image.open(path)
    expected, pixels = eval_recipe(v1)(image), np.array(image)
    planar = np.ascontiguousarray(pixels.transpose(2, 0, 1)).transpose(1, 2, 0)
    reversed_twice = pixels[::-1, :, ::-1].copy()[::-1, :, ::-1]
    data = path.read_bytes()
    sources = [path, str(path), data, bytearray(data), image, pixels, planar, reversed_twice]
    for source in sources:
        assert_same_pixels(fuse(eval_recipe(v1))(source), expected)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "I"])
def test_an_image_of_another_mode_keeps_it_and_stays_aligned(mode):
    transform = v1.Compose([v1.RandomCrop(20), v1.RandomHorizontalFlip(), v1.PILToTensor()])
    mask = picture(50, 40).convert(mode)
    assert torch.equal(seeded(fuse(transform), mask)[0], seeded(transform, mask)[0])


@pytest.mark.parametrize("position", range(5))
def test_an_unknown_step_gets_the_type_it_expects(position):
    seen = []
    transform = train_recipe(v1)
    transform.transforms.insert(position, lambda value: seen.append(value) or value)
    data = encode(picture(80, 70))
    assert_same_pixels(seeded(fuse(transform), data)[0], seeded(transform, pillow_decode(data))[0])
    assert_same_pixels(*seen)
    assert repr(fuse(transform)).count("native") == (2 if position in (1, 2) else 1)


@pytest.mark.parametrize("step", [np.array, ImageOps.grayscale, ImageOps.exif_transpose])
def test_an_unknown_step_may_change_the_type_or_read_metadata(step):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(picture(80, 50), exif=exif)
    transform = v1.Compose([v1.Resize(30), step, v1.ToTensor()])
    assert_same_pixels(fuse(transform)(data), transform(pillow_decode(data)))


@pytest.mark.parametrize(
    "mode, levels", [("nearest", 0), ("bilinear", 1), ("bicubic", 2)], ids=lambda value: value
)
def test_v2_recipe_that_makes_a_tensor_first(mode, levels):
    crop = v2.RandomResizedCrop(48, interpolation=v1.InterpolationMode(mode))
    transform = v2.Compose([v2.ToImage(), crop, v2.RandomHorizontalFlip()])
    fused = fuse(transform)
    assert "as written" not in repr(fused)
    for seed in range(20):
        image = picture(60 + 9 * seed, 190 - 7 * seed, seed)
        ours = seeded(fused, image, seed)[0]
        assert isinstance(ours, tv_tensors.Image)
        assert_same_pixels(ours, seeded(transform, image, seed)[0], levels)


@settings(max_examples=150)
@given(st.sampled_from([v1, v2]), recipes.tones, recipes.moves, st.integers(0, 99))
def test_moves_after_the_tensor_are_native_only_within_the_tolerance(library, tone, move, seed):
    transform = build(library, [*tone, move])
    image = picture(100, 85, seed)
    try:
        theirs, _ = seeded(transform, image, seed)
    except (TypeError, ValueError, RuntimeError):
        return  # torchvision lacks this combination for tensors
    if theirs.shape[-1] == 1:
        return  # torch's antialiased resize to a width of 1 disagrees with its own other widths
    bicubic = move[1].get("interpolation") is v1.InterpolationMode.BICUBIC
    levels = recipes.resizes([move]) * (2 if bicubic else 1)
    assert_same_pixels(seeded(fuse(transform), image, seed)[0], theirs, levels)


def test_v2_conversions():
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    for transform in (v2.Compose(steps), torch.nn.Sequential(*steps, v2.ToPureTensor())):
        assert "as written" not in repr(fuse(transform))
        assert_same_pixels(fuse(transform)(picture(9, 7)), transform(picture(9, 7)), 0)


SAMPLES = {
    "arguments": lambda image, mask, boxes: (image, mask, boxes),
    "an image and a target": lambda image, mask, boxes: (image, {"mask": mask, "boxes": boxes}),
    "a tuple": lambda image, mask, boxes: [(image, mask)],
    "a dict": lambda image, mask, boxes: [{"name": "cat.jpg", "image": image, "boxes": boxes}],
}


@pytest.mark.parametrize("pack", SAMPLES.values(), ids=SAMPLES)
@pytest.mark.parametrize(
    "form", [str, lambda path: path, lambda path: path.read_bytes(), Image.open]
)
def test_v2_samples_with_masks_and_boxes(tmp_path, pack, form):
    picture(90, 60).save(path := tmp_path / "a.jpg")
    mask = tv_tensors.Mask(torch.arange(60 * 90).view(60, 90) % 7)
    boxes = tv_tensors.BoundingBoxes([[3, 4, 50, 40]], format="XYXY", canvas_size=(60, 90))
    transform = v2.Compose([v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.ToImage()])

    def outcome(call, image):
        torch.manual_seed(0)
        return call(*pack(image, mask, boxes)), torch.rand(1)

    assert_same(outcome(fuse(transform), form(path)), outcome(transform, Image.open(path)))


def test_a_sample_with_several_paths_and_no_image_is_refused():
    with pytest.raises(TypeError, match="which of 2"):
        fuse(v2.Resize(8))({"left": "a.jpg", "right": "b.jpg"})


def test_survives_pickling():
    fused, image = fuse(eval_recipe(v1)), picture(50, 40)
    assert torch.equal(pickle.loads(pickle.dumps(fused))(image), fused(image))


def test_errors_name_what_is_wrong(tmp_path):
    fused = fuse(eval_recipe(v1))
    with pytest.raises(FileNotFoundError, match="absent.jpg"):
        fused(tmp_path / "absent.jpg")
    with pytest.raises(OSError, match="truncated"):
        fused(encode(picture(90, 90))[:-300])
    with pytest.raises(TypeError, match="float32"):
        fused(np.zeros((4, 4, 3), np.float32))
    with pytest.raises(TypeError, match="transform"):
        fuse([v1.ToTensor()])
    with pytest.raises(ValueError, match="larger than"):
        fuse(v1.RandomCrop(50))(picture(20, 20))


@pytest.mark.parametrize("mode", [v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC])
def test_real_photos(shared_data, mode):
    transform = v1.Compose([v1.RandomResizedCrop(224, interpolation=mode), v1.PILToTensor()])
    fused = fuse(transform)
    for seed, path in enumerate(sorted(shared_data("imagenet").glob("*/*"))):
        theirs, _ = seeded(transform, pillow_decode(path.read_bytes()), seed)
        assert_same_pixels(seeded(fused, path, seed)[0], theirs)
