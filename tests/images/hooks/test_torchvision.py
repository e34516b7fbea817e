import copy
import io
import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional, v2

from tests.images.rendering import needs_kernel
from tests.loaders import assert_same
from tests.pictures import MEAN, STD, encode, picture, train_recipe
from threadloader.images import hooks
from threadloader.images.image import DeferredImage
from threadloader.images.local import ASKED, BY_KERNEL, reporting

pytestmark = needs_kernel

PHOTO = encode(picture(83, 61))


def both_ways(call):
    """The outcome with the hooks, after a check that it is the one without them."""

    def outcome():
        torch.manual_seed(0)
        try:
            return call(Image.open(io.BytesIO(PHOTO)))
        except Exception as error:
            return type(error), str(error)

    expected = outcome()
    with reporting() as report, hooks.deferred_images():
        assert_same(outcome(), expected)
    return report


@pytest.mark.parametrize(
    "call",
    [
        lambda image: functional.resize(functional.hflip(image), 70, max_size=90),
        lambda image: functional.adjust_hue(image, -0.3),
        lambda image: functional.rgb_to_grayscale(image, 3),
        lambda image: functional.rgb_to_grayscale(image),
        lambda image: functional.affine(image, 20, [3, 4], 1.2, [5, 0], fill=9),
        lambda image: functional.solarize(functional.posterize(image, 3), 100),
        lambda image: v2.functional.adjust_contrast(v2.functional.equalize(image), 1.3),
    ],
)
def test_functions_never_ask_for_the_pixels(call):
    report = both_ways(lambda image: functional.to_tensor(call(image)))
    assert report[BY_KERNEL] and not any(kind == ASKED for kind, _ in report)


numbers = st.floats(-3, 3) | st.sampled_from([0.0, 1e-60, 1])
statistics = st.lists(numbers, min_size=3, max_size=3) | st.sampled_from([MEAN, [0.5], 0.5])
LAYOUTS = [
    *[lambda tensor: tensor] * 4,
    lambda tensor: tensor.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    lambda tensor: tensor[:, :1],
    lambda tensor: tensor[None],
    lambda tensor: tensor.half(),
    lambda tensor: tensor.byte(),
    lambda tensor: tensor.requires_grad_(),
    tv_tensors.Image,
]


@given(statistics, statistics, st.sampled_from(LAYOUTS), st.booleans())
def test_normalize(mean, std, lay_out, inplace):
    def call(image):
        tensor = lay_out(functional.to_tensor(image))
        result = functional.normalize(tensor, mean, std, inplace)
        return result.nan_to_num(), tensor.nan_to_num(), result.stride(), result is tensor

    both_ways(call)


@pytest.mark.parametrize("pack", [lambda *parts: parts, lambda *parts: [dict(enumerate(parts))]])
def test_v2_samples_with_a_mask_and_boxes(pack):
    steps = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.ToImage()]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    mask = tv_tensors.Mask(torch.arange(61 * 83).view(61, 83) % 7)
    boxes = tv_tensors.BoundingBoxes([[3, 4, 50, 40]], format="XYXY", canvas_size=(61, 83))
    report = both_ways(lambda image: transform(*pack(image, mask, boxes, "a label")))
    assert report[BY_KERNEL] == 1 and not any(kind == ASKED for kind, _ in report)


def test_a_decoded_image_beside_a_mask_is_copied_once():
    convert = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    image, mask = picture(83, 61), tv_tensors.Mask(torch.zeros(61, 83))
    both_ways(lambda _: convert(image, mask))  # makes the tables
    with patch.object(DeferredImage, "copy_of", wraps=DeferredImage.copy_of) as copy_of:
        both_ways(lambda _: convert(image, mask))
    assert copy_of.call_count == 1


PARTS = {
    "photo": lambda image: image,
    "grey photo": lambda image: image.convert("L"),
    "mask": lambda image: tv_tensors.Mask(torch.arange(61 * 83).view(61, 83).byte()),
    "boxes": lambda image: tv_tensors.BoundingBoxes(
        [[3, 4, 50, 40]], format="XYXY", canvas_size=(61, 83)
    ),
    "tensor": lambda image: torch.ones(3, 61, 83, dtype=torch.uint8),
    "array": np.array,
    "v2 image": tv_tensors.Image,
    "label": lambda image: "cat",
    "nothing": lambda image: None,
}
SAMPLE_STEPS = [
    *(v2.RandomResizedCrop(16), v2.RandomResizedCrop((9, 20), (0.9, 1), (3, 4)), v2.ToImage()),
    *(v2.PILToTensor(), v2.ConvertImageDtype(), v2.ToTensor(), v2.ToPureTensor()),
    *(v2.Normalize(MEAN, STD), v1.ToTensor()),
    v2.ToDtype(torch.float32, scale=True),
    v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}),
]


@settings(max_examples=300)
@example(["boxes"], 0, [v2.ToPureTensor(), v2.ToDtype(torch.float32, scale=True)], False)
@given(
    st.lists(st.sampled_from(sorted(PARTS)), max_size=3),
    st.integers(0, 3),
    st.lists(st.sampled_from(SAMPLE_STEPS), min_size=1, max_size=4),
    st.booleans(),
)
def test_any_v2_sample_under_crops_and_conversions(names, place, steps, spreads):
    def call(image):
        parts = [PARTS[name](image) for name in (*names[:place], "photo", *names[place:])]
        result = v2.Compose(steps)(*parts) if spreads else v2.Compose(steps)(parts)
        return result, torch.rand(1)

    both_ways(call)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_normalize_under_vmap():
    both_ways(lambda *_: torch.vmap(v1.Normalize(MEAN, STD))(torch.rand(2, 3, 4, 5)))


def test_transforms_can_still_be_scripted_compiled_and_pickled():
    both_ways(train_recipe(v1))
    batch = torch.rand(3, 40, 40)
    steps = torch.nn.Sequential(v1.CenterCrop(32), v1.Normalize(MEAN, STD))
    chain = v2.Compose([v2.CenterCrop(32), v2.Normalize(MEAN, STD)])
    twins = [torch.jit.script(steps), copy.deepcopy(steps), pickle.loads(pickle.dumps(chain))]
    twins += [torch.compile(steps, backend="eager")]  # v1's Normalize breaks the graph by itself
    twins += [torch.compile(chain, backend="eager", fullgraph=True)]
    for twin in twins:
        assert torch.equal(twin(batch), steps(batch))
