import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.images import augmentations, recipes
from tests.images.augmentations import gaps_under_one_seed, make
from tests.pictures import picture
from threadloader import transforms

moves = recipes.moves | augmentations.pad(recipes.level, st.integers(-5, 12))
pictures = st.builds(picture, st.integers(13, 80), st.integers(13, 80), st.integers(0, 99))


@settings(max_examples=300)
@given(moves, pictures, st.sampled_from(["RGB", "L", "RGBA", "P", "I", "F"]), st.integers(0, 99))
def test_equals_torchvision_on_pil_images(pair, image, mode, seed):
    assume(mode == "RGB" or not isinstance(pair[1].get("fill"), tuple))
    ours, theirs = make(transforms, pair), make(v1, pair)
    assert not gaps_under_one_seed(ours, theirs, image.convert(mode), seed).any()


@settings(max_examples=200)
@given(moves, pictures, st.sampled_from([torch.uint8, torch.float32]), st.booleans())
def test_equals_torchvision_on_tensors(pair, image, dtype, is_batch):
    tensor = v1.ConvertImageDtype(dtype)(v1.PILToTensor()(image))
    tensor = torch.stack([tensor, tensor.flip(0)]) if is_batch else tensor
    ours, theirs = make(transforms, pair), make(v1, pair)
    try:
        torch.manual_seed(0)
        theirs(tensor)
    except (TypeError, RuntimeError, IndexError):
        assume(False)  # v1 lacks a fill by channel, and reflections wider than the tensor
    assert gaps_under_one_seed(ours, theirs, tensor, 0).max() < 1e-3


def test_a_fill_by_channel_on_a_tensor():
    tensor = v1.PILToTensor()(picture(9, 7))
    assert torch.equal(transforms.Pad(2, (1, 2, 3))(tensor), v2.Pad(2, (1, 2, 3))(tensor))


@pytest.mark.parametrize(
    "name, settings, named",
    [
        ("Resize", {"size": 0}, "size"),
        ("Resize", {"size": 20, "max_size": 10}, "max_size"),
        ("CenterCrop", {"size": (1, 2, 3)}, "size"),
        ("Pad", {"padding": (1, 2, 3)}, "padding"),
        ("Pad", {"padding": 1.5}, "padding"),
        ("Pad", {"padding": 1, "fill": "red"}, "fill"),
        ("RandomCrop", {"size": 4, "padding_mode": "wrap"}, "padding_mode"),
        ("RandomResizedCrop", {"size": 4, "scale": (1, 0.5)}, "scale"),
        ("RandomResizedCrop", {"size": 4, "ratio": (0, 1)}, "ratio"),
        ("RandomVerticalFlip", {"p": 2}, "p must"),
    ],
)
def test_a_bad_argument_is_named(name, settings, named):
    with pytest.raises((TypeError, ValueError), match=named):
        make(transforms, (name, settings))
