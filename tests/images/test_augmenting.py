"""Native augmentations against torchvision under one seed, at the tolerances in the docs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.images import augmentations as some
from tests.images.augmentations import BICUBIC, BILINEAR, NEAREST, gaps_under_one_seed, make, noise
from tests.images.recipes import seeded
from tests.pictures import MEAN, RESIZE_SLACK, STD, encode, picture, pillow_decode
from threadloader import fuse, transforms

opencv = pytest.importorskip("threadloader.images.opencv")
needs_fine_sampling = pytest.mark.skipif(
    not opencv.samples_finely(), reason="this OpenCV leaves bilinear tensor warps as written"
)

FILTERS = NEAREST, BILINEAR, BICUBIC
libraries = st.sampled_from([v1, v2, transforms])
seeds = st.integers(0, 9999)
images = st.builds(noise, st.integers(24, 70), st.integers(24, 70), seeds)
tiny_images = st.builds(noise, st.integers(1, 5), st.integers(1, 5), seeds)
to_tensor = st.sampled_from([(v1, v1.PILToTensor()), (v2, v2.ToImage())])


def native_gaps(transform, image, seed):
    fused = fuse(transform)
    assert "as written" not in repr(fused)
    return gaps_under_one_seed(fused, transform, image, seed)


@settings(max_examples=600)
@given(
    libraries,
    st.one_of(
        some.per_pixel, some.pad(), some.jitter, some.warps(*FILTERS), some.automatic(*FILTERS)
    ),
    images | tiny_images,
    seeds,
)
def test_these_give_pillows_very_pixels(library, pair, image, seed):
    assert not native_gaps(make(library, pair), image, seed).any()


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("policy", v1.AutoAugmentPolicy)
def test_every_pair_of_every_policy(library, policy):
    transform, image = library.AutoAugment(policy), noise(41, 30, 7)
    fused = fuse(transform)
    assert "as written" not in repr(fused)
    for seed in range(150):
        assert not gaps_under_one_seed(fused, transform, image, seed).any()


@settings(max_examples=60)
@given(libraries, some.blur, images, seeds)
def test_blurs_are_within_a_level(library, pair, image, seed):
    assert native_gaps(make(library, pair), image, seed).max() <= 1


@settings(max_examples=100)
@given(to_tensor, some.per_pixel | some.blur | some.erasing, images, seeds)
def test_on_a_uint8_tensor(first, pair, image, seed):
    transform = v2.Compose([first[1], make(first[0], pair)])
    assert native_gaps(transform, image, seed).max() <= (pair[0].endswith(("Blur", "scale")))


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_each_part_of_jitter_on_a_uint8_tensor(library, name):
    transform = v2.Compose([v2.PILToTensor(), library.ColorJitter(**{name: 0.5})])
    for seed in range(20):
        gaps = native_gaps(transform, noise(50, 40, seed), seed)
        assert gaps.max() <= 1
        assert gaps.mean() < 0.05


@needs_fine_sampling
@settings(max_examples=150)
@given(
    to_tensor,
    some.warps(
        NEAREST, BILINEAR, degrees=st.just(170), expand=[False], fill=st.none() | some.fills
    ),
    images,
    seeds,
)
def test_warps_on_a_uint8_tensor(first, pair, image, seed):
    gaps = native_gaps(v2.Compose([first[1], make(first[0], pair)]), image, seed)
    if pair[1]["interpolation"] is BILINEAR:
        assert gaps.max() <= 1
    else:
        assert gaps.any(0).mean() < 0.005  # points on the line between two pixels


@needs_fine_sampling
@pytest.mark.parametrize("library", [v1, v2])
def test_each_operation_of_the_menu_on_a_uint8_tensor(library):
    transform = v2.Compose([v2.PILToTensor(), library.TrivialAugmentWide(interpolation=BILINEAR)])
    for seed in range(100):
        assert native_gaps(transform, noise(50, 40, seed), seed).max() <= 1


@settings(max_examples=60)
@given(libraries, some.erasing, images, seeds)
def test_erasing_after_normalize(library, pair, image, seed):
    steps = [v1.ToTensor(), v1.Normalize(MEAN, STD), make(library, pair)]
    assert not native_gaps(v1.Compose(steps), image, seed).any()


def test_erasing_keeps_v2s_type_and_takes_its_pil_images():
    scaled = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.RandomErasing(1)])
    assert type(fuse(scaled)(noise(30, 30))) is tv_tensors.Image
    assert not native_gaps(v2.RandomErasing(1, value=9), noise(30, 30), 0).any()


@pytest.mark.parametrize("library", [v1, v2, transforms])
@pytest.mark.parametrize("tensor_first", [False, True])
def test_nested_branches(library, tensor_first):
    T = library
    choice = T.RandomChoice([T.RandomSolarize(90), T.Pad(3), T.CenterCrop(25)], p=[1, 2, 3])
    steps = [T.RandomApply([T.RandomCrop(28), choice], p=0.7), T.RandomHorizontalFlip()]
    steps.insert(0 if tensor_first else 2, T.PILToTensor())
    transform = T.Compose([*steps, T.ConvertImageDtype(torch.float32)])
    for seed in range(30):
        assert not native_gaps(transform, noise(40, 33, seed), seed).any()


@pytest.mark.parametrize("inner", [ImageOps.mirror, ImageOps.grayscale, np.array])
def test_an_unknown_step_in_a_branch_costs_only_itself(inner):
    branch = v1.RandomApply([v1.RandomSolarize(99), inner])
    transform = v1.Compose([v1.CenterCrop(20), branch, v1.ToTensor()])
    fused = fuse(transform)
    assert repr(fused).count("as written") == 1
    assert repr(fused).endswith("native: ToTensor)")
    for seed in range(8):
        assert not gaps_under_one_seed(fused, transform, noise(30, 30), seed).any()


def test_one_channel_of_gray_has_a_table_of_its_own():
    transform = v1.Compose([v1.Grayscale(), v1.ToTensor(), v1.Normalize([0.5], [0.2])])
    assert repr(fuse(transform)) == "fuse(native: Grayscale, ToTensor, Normalize)"
    assert not gaps_under_one_seed(fuse(transform), transform, noise(20, 9), 0).any()


@pytest.mark.parametrize("first", [v2.Identity(), v2.ToImage()])
def test_an_image_of_another_mode_gets_the_steps_themselves(first):
    steps = [v2.RandAugment(), v2.RandomApply([v2.GaussianBlur(3)]), v2.ToImage()]
    transform = v2.Compose([first, *steps, v2.ToDtype(torch.float32), v2.RandomErasing()])
    for seed in range(10):
        assert not native_gaps(transform, noise(30, 30).convert("L"), seed).any()


def test_takes_a_file_first_and_never_writes_to_an_array():
    transform = v2.Compose([v2.RandomErasing(1), v2.RandAugment(), v2.PILToTensor()])
    fused, data = fuse(transform), encode(picture(60, 50))
    image = pillow_decode(data)
    pixels = np.array(image)
    for seed in range(20):
        for source in (data, pixels, pixels[::-1].copy()[::-1]):
            assert torch.equal(seeded(fused, source, seed)[0], seeded(transform, image, seed)[0])
    assert np.array_equal(pixels, image)


@pytest.mark.parametrize(
    "step",
    [v1.ColorJitter(0.3), v1.ColorJitter(saturation=0.3), v1.GaussianBlur(3), v1.Grayscale()],
)
def test_a_later_step_finds_metadata_only_where_torchvision_keeps_it(step):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(picture(40, 25), exif=exif)
    transform = v1.Compose([step, ImageOps.exif_transpose])
    assert fuse(transform)(data).size == transform(pillow_decode(data)).size


def test_a_blur_wider_than_the_image_is_refused_as_torchvision_does():
    with pytest.raises(ValueError, match="kernel_size"):
        fuse(v1.GaussianBlur(23))(noise(11, 40))


@pytest.mark.skipif(
    RESIZE_SLACK > 0, reason="Pillow-SIMD resizes otherwise, and later steps amplify it"
)
@pytest.mark.parametrize(
    "step", [v1.RandAugment(), v2.TrivialAugmentWide(), v1.ColorJitter(*[0.4] * 3)]
)
def test_real_photos(shared_data, step):
    transform = v1.Compose([v1.RandomResizedCrop(224), step, v1.PILToTensor()])
    fused = fuse(transform)
    for seed, path in enumerate(sorted(shared_data("imagenet").glob("*/*"))[::4][:60]):
        theirs, _ = seeded(transform, pillow_decode(path.read_bytes()), seed)
        assert torch.equal(seeded(fused, path, seed)[0], theirs)
