import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1

from tests.images import augmentations as some
from tests.images.augmentations import BICUBIC, BILINEAR, NEAREST, gaps_under_one_seed, make, noise
from tests.images.recipes import level, seeded
from threadloader import transforms
from threadloader.transforms.policies import sub_policies


@settings(max_examples=300)
@given(
    some.automatic(NEAREST, BILINEAR, BICUBIC, fill=level),
    st.sampled_from(["RGB", "L"]),
    st.integers(0, 9999),
)
def test_equals_torchvision_on_pil_images(pair, mode, seed):
    image = noise(37, 29, seed).convert(mode)
    assert not gaps_under_one_seed(make(transforms, pair), make(v1, pair), image, seed).any()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_each_operation_equals_torchvision_on_uint8_tensors(mode):
    ours, theirs = (each.TrivialAugmentWide(interpolation=BILINEAR) for each in (transforms, v1))
    for seed in range(100):
        tensor = v1.PILToTensor()(noise(37, 29, seed).convert(mode))
        assert gaps_under_one_seed(ours, theirs, tensor, seed).max() <= 1


def test_a_float_tensor_gets_what_its_levels_would():
    transform = transforms.RandAugment(1, magnitude=13, interpolation=BILINEAR)
    for seed in range(60):
        levels = v1.PILToTensor()(noise(37, 29, seed))
        scaled, whole = (seeded(transform, each, seed)[0] for each in (levels / 255, levels))
        torch.testing.assert_close(scaled * 255, whole.float(), rtol=0, atol=2)


@pytest.mark.parametrize("policy", v1.AutoAugmentPolicy)
def test_the_policies_are_torchvisions(policy):
    assert sub_policies(transforms.AutoAugmentPolicy(policy)) == v1.AutoAugment(policy).policies
