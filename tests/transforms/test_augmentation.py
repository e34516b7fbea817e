import inspect
import pickle

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.images import augmentations as some
from tests.images.augmentations import BICUBIC, BILINEAR, NEAREST, gaps_under_one_seed, make, noise
from tests.images.recipes import level
from threadloader import transforms

seeds = st.integers(0, 9999)
images = st.builds(noise, st.integers(13, 50), st.integers(13, 50), seeds)


@st.composite
def tensors(draw, modes=("RGB", "L")):
    tensor = v1.PILToTensor()(draw(images).convert(draw(st.sampled_from(modes))))
    tensor = v1.ConvertImageDtype(draw(st.sampled_from([torch.uint8, torch.float32])))(tensor)
    return torch.stack([tensor, tensor.flip(0)]) if draw(st.booleans()) else tensor


def gaps(pair, image, seed, library=v1):
    return gaps_under_one_seed(make(transforms, pair), make(library, pair), image, seed)


@settings(max_examples=300)
@given(
    st.one_of(
        some.jitter, some.per_pixel, some.blur, some.warps(NEAREST, BILINEAR, BICUBIC, fill=level)
    ),
    images,
    st.sampled_from(["RGB", "L", "RGBA"]),
    seeds,
)
def test_equals_torchvision_on_pil_images(pair, image, mode, seed):
    assume(mode != "RGBA" or pair[0] not in ("RandomSolarize", "RandomGrayscale"))
    assert gaps(pair, image.convert(mode), seed).max() <= (pair[0] == "GaussianBlur")


@settings(max_examples=200)
@given(
    st.one_of(
        some.blur,
        some.warps(BILINEAR, fill=st.just(1), degrees=st.just(170)),
        st.just(("Grayscale", {})),
        st.just(("RandomGrayscale", {"p": 0.7})),
        st.just(("RandomSolarize", {"threshold": 0.6})),
        *(
            st.just(("ColorJitter", {name: 0.5}))
            for name in inspect.signature(v1.ColorJitter).parameters
        ),
    ),
    tensors(),
    seeds,
)
def test_equals_torchvision_on_tensors(pair, tensor, seed):
    assert gaps(pair, tensor, seed).max() <= (0.01 if tensor.is_floating_point() else 1)


@given(some.warps(NEAREST, fill=st.just(1), degrees=st.just(170)), tensors(), seeds)
def test_nearest_warps_on_tensors(pair, tensor, seed):
    assert (gaps(pair, tensor, seed) > 0).mean() < 0.005


@given(some.erasing, tensors(["RGB"]), seeds)
def test_erasing(pair, tensor, seed):
    before = tensor.clone()
    assert not gaps(pair, tensor, seed).any()
    assert not gaps(pair, noise(30, 20), seed, v2).any()
    assert torch.equal(tensor, before)


@pytest.mark.parametrize("name", sorted(set(transforms.__all__) & set(dir(v1))))
def test_takes_torchvisions_arguments_in_their_order(name):
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (transforms, v1))
    assert list(ours.parameters) == list(theirs.parameters)


def test_survives_pickling():
    transform = transforms.RandomApply([transforms.AutoAugment(), transforms.ColorJitter(0.2)], 1)
    copy = pickle.loads(pickle.dumps(transform))
    assert not gaps_under_one_seed(copy, transform, noise(20, 20), 3).any()


@pytest.mark.parametrize(
    "name, settings, named",
    [
        ("ColorJitter", {"brightness": -1}, "brightness"),
        ("ColorJitter", {"contrast": (2, 1)}, "contrast"),
        ("ColorJitter", {"saturation": "much"}, "saturation"),
        ("ColorJitter", {"hue": 0.6}, "hue"),
        ("Grayscale", {"num_output_channels": 2}, "num_output_channels"),
        ("RandomGrayscale", {"p": -0.1}, "p must"),
        ("RandomSolarize", {"threshold": None}, "threshold"),
        ("GaussianBlur", {"kernel_size": 4}, "kernel_size"),
        ("GaussianBlur", {"kernel_size": 3, "sigma": 0}, "sigma"),
        ("RandomRotation", {"degrees": -5}, "degrees"),
        ("RandomRotation", {"degrees": float("nan")}, "degrees"),
        ("RandomRotation", {"degrees": 5, "center": (1,)}, "center"),
        ("RandomRotation", {"degrees": 5, "interpolation": "lanczos"}, "interpolation"),
        ("RandomAffine", {"degrees": 0, "translate": (0, 2)}, "translate"),
        ("RandomAffine", {"degrees": 0, "scale": (0, 1)}, "scale"),
        ("RandomAffine", {"degrees": 0, "shear": (1, 2, 3)}, "shear"),
        ("RandomAffine", {"degrees": 0, "fill": "red"}, "fill"),
        ("RandomErasing", {"value": "noise"}, "value"),
        ("RandomErasing", {"scale": (0, 2)}, "scale"),
        ("RandAugment", {"magnitude": 31}, "magnitude"),
        ("RandAugment", {"num_ops": 1.5}, "num_ops"),
        ("TrivialAugmentWide", {"num_magnitude_bins": 1}, "num_magnitude_bins"),
        ("AutoAugment", {"policy": "mnist"}, "policy"),
        ("RandomApply", {"transforms": abs}, "transforms"),
        ("RandomChoice", {"transforms": []}, "transforms"),
        ("RandomChoice", {"transforms": [abs], "p": [1, 2]}, "p must"),
        ("RandomChoice", {"transforms": [abs], "p": [0]}, "p must"),
    ],
)
def test_a_bad_argument_is_named(name, settings, named):
    with pytest.raises((TypeError, ValueError), match=named):
        make(transforms, (name, settings))


def test_a_bad_image_is_described():
    with pytest.raises(TypeError, match=r"shape \(4, 4\)"):
        transforms.ColorJitter(0.1)(torch.zeros(4, 4))
    with pytest.raises(TypeError, match="1 or 3 channels"):
        transforms.ColorJitter(0.1)(torch.zeros(4, 4, 4))
    with pytest.raises(ValueError, match="value="):
        transforms.RandomErasing(1, value=(1, 2))(torch.zeros(3, 40, 40))
