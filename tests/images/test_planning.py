import subprocess
import sys

import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.images.augmentations import BICUBIC, gaps_under_one_seed, noise
from tests.pictures import MEAN, RESIZE_SLACK, STD, train_recipe
from threadloader import fuse
from threadloader.images.planning import Fidelity, make_plan

pytest.importorskip("cv2")

scale = v2.ToDtype(torch.float32, scale=True)


def outline(steps):
    return repr(fuse(v2.Compose(steps)))[5:-1].split("; ")


def planned(steps, mode="RGB", size=None, fidelity=Fidelity.TOLERANT):
    return make_plan(steps, mode, size, fidelity)


def test_sizes_are_known_where_they_cannot_vary():
    steps = [v1.Pad((1, 2)), v1.ToTensor()]
    assert planned(steps, size=(10, 20)).size == (12, 24)
    assert planned(steps).size is None
    assert planned([train_recipe(v2)]).size == (32, 32)


@pytest.mark.parametrize(
    "steps",
    [
        [v1.GaussianBlur(3)],
        [v1.PILToTensor(), v1.Resize(9)],
        [v2.ToImage(), v2.ColorJitter(contrast=0.3)],
        [v1.ToTensor(), v1.RandomResizedCrop(9)],
    ],
)
def test_only_fuse_takes_a_step_that_is_within_a_tolerance(steps):
    assert not planned(steps).obstacle
    exact = planned(steps, fidelity=Fidelity.VALUES)
    assert exact.count == len(steps) - 1 and "exact result" in exact.obstacle


@pytest.mark.parametrize("size", [1, (7, 1), (1, 7)])
def test_a_resize_to_one_row_or_column(size):
    plan = fuse(v1.Resize(size))
    assert gaps_under_one_seed(plan, v1.Resize(size), noise(30, 40), 0).max() <= RESIZE_SLACK


def test_a_branch_of_unknown_steps_runs_as_written():
    assert outline([v1.RandomApply([abs])])[0].startswith("as written: RandomApply (it holds abs")


def test_a_conversion_that_needs_an_unknown_steps_tensor_is_not_said_to_fail():
    (_, normalize) = outline([torch.as_tensor, v1.Normalize(MEAN, STD)])
    assert normalize == "as written: Normalize (it takes a tensor)"


@pytest.mark.parametrize("mode", ["box", "hamming", "lanczos"])
def test_every_filter_is_native(mode):
    resize = v1.Resize((13, 50), v1.InterpolationMode(mode))
    assert outline([resize]) == ["native: Resize"]
    assert gaps_under_one_seed(fuse(resize), resize, noise(30, 40), 0).max() <= RESIZE_SLACK


def test_more_steps_than_a_program_holds():
    transform = v1.Compose([v1.RandomHorizontalFlip(), v1.Pad((1, 0, 0, 0))] * 70)
    assert not gaps_under_one_seed(fuse(transform), transform, noise(9, 7), 0).any()


def test_a_whole_recipe_is_one_plan():
    steps = [
        v1.Resize(8),
        v1.RandAugment(),
        v1.ToTensor(),
        v1.Normalize(MEAN, STD),
        v1.RandomErasing(),
    ]
    assert outline(steps) == ["native: Resize, RandAugment, ToTensor, Normalize, RandomErasing"]


def test_a_uint8_tensor_is_made_only_when_something_needs_it():
    assert outline([v2.ToImage(), v2.RandAugment(), v2.GaussianBlur(3), abs]) == [
        "native: ToImage, RandAugment, GaussianBlur",
        "as written: abs (it is not a known transform)",
    ]


@pytest.mark.parametrize(
    "steps, reason",
    [
        ([v1.Pad(-2)], "negative"),
        ([v1.RandomInvert()], "no stage"),
        ([v1.RandomRotation(30, fill=9.5)], "fill"),
        ([v1.Grayscale(), v1.ColorJitter(0.5)], "only on RGB"),
        ([v1.ToTensor(), v1.ColorJitter(0.5)], "already scaled"),
        ([v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Pad(2)], "already scaled"),
        ([v1.ToTensor(), v1.RandomErasing(), v1.Normalize(MEAN, STD)], "erasing"),
        ([v2.ToImage(), v2.RandomRotation(30, expand=True)], "expands"),
        ([v2.ToImage(), v2.Grayscale()], "one channel"),
        ([v2.ToImage(), v2.RandomApply([v2.RandomSolarize(9), v2.ToPILImage()])], "ToPILImage"),
        ([v2.ToImage(), v2.RandomApply([scale])], "conversion"),
        ([v2.RandomApply([v2.ToImage()])], "conversion"),
    ],
)
def test_what_would_differ_runs_as_written_and_says_why(steps, reason):
    transform = v2.Compose(steps)
    plan = fuse(transform)
    assert reason in planned(steps).obstacle
    for seed in range(4):
        assert not gaps_under_one_seed(plan, transform, noise(30, 20), seed).any()


@pytest.mark.parametrize(
    "steps",
    [
        [v1.RandomErasing(1)],
        [v1.RandomRotation(9, fill=(1, 2))],
        [v2.ToImage(), v2.RandomRotation(9, BICUBIC)],
        [v2.ToImage(), v2.RandomSolarize(256, 1)],
    ],
)
def test_what_torchvision_refuses_is_left_for_it_to_refuse(steps):
    plan = fuse(v2.Compose(steps))
    assert planned(steps).obstacle
    with pytest.raises((AttributeError, TypeError, ValueError)):
        plan(noise(30, 20))


def test_with_one_channel_augmentations_run_as_written():
    assert planned([v1.Pad(2), v1.RandomRotation(9), v1.ToTensor()], "L").text == (
        "native: Pad; as written: RandomRotation (augmentations are native only on RGB images)"
    )


def test_works_without_opencv_and_torchvision():
    script = """
import sys
sys.modules["cv2"] = sys.modules["torchvision"] = None
from PIL import Image
from threadloader import fuse, transforms as T
fused = fuse(T.Compose([T.Resize(8), T.RandAugment(), T.GaussianBlur(3), T.ToTensor()]))
print(fused, fused(Image.new("RGB", (20, 20))).shape)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "RandAugment; as written: GaussianBlur (it needs OpenCV" in printed.stdout, (
        printed.stderr
    )
    assert "[3, 8, 8]" in printed.stdout
