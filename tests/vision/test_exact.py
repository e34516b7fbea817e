"""A Compose on a worker against the same Compose on the main thread."""

import io
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.loaders import Samples, assert_matches_fork, assert_same
from tests.pictures import encode, picture, train_recipe
from tests.vision import augmentations, recipes
from tests.vision.augmentations import BICUBIC, BILINEAR, NEAREST
from tests.vision.rendering import needs_kernel
from threadloader.vision import hooks

pytestmark = needs_kernel

PHOTO = encode(picture(83, 61), dpi=(300, 300))
FILES = [PHOTO, encode(picture(50, 70).convert("L")), encode(picture(64, 64), "PNG")]
FILES += [encode(picture(40, 50).convert(mode), "PNG") for mode in ("P", "RGBA")]
STEPS = st.one_of(
    recipes.moves,
    augmentations.jitter,
    augmentations.per_pixel,
    augmentations.blur,
    augmentations.pad(),
    augmentations.warps(NEAREST, BILINEAR, BICUBIC),
    augmentations.automatic(NEAREST, BILINEAR),
)


def outcome(transform, data, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    try:
        result = transform(Image.open(io.BytesIO(data)))
    except Exception as error:
        return type(error)
    if isinstance(result, Image.Image):
        return result.mode, result.size, result.info, result.tobytes(), torch.rand(1)
    return result, result.stride(), torch.rand(1)


@settings(max_examples=300)
@given(
    st.sampled_from([v1, v2]),
    st.lists(STEPS, min_size=1, max_size=3),
    recipes.tones | st.just([]),
    st.sampled_from(FILES),
    st.integers(0, 99),
)
def test_gives_torchvisions_very_results_draws_and_errors(library, steps, tone, data, seed):
    transform = recipes.build(library, steps + tone)
    expected = outcome(transform, data, seed)
    with hooks.deferred_images():
        assert_same(outcome(transform, data, seed), expected)


EDITS = {
    "a size": lambda steps, index: setattr(steps[0], "size", (20 + index, 30)),
    "a list in place": lambda steps, index: steps[3].mean.__setitem__(0, index / 10),
    "a tensor in place": lambda steps, index: steps[3].std.mul_(1.1),
    "the steps": lambda steps, index: steps.insert(1, v1.RandomGrayscale(0.3)),
    "a method": lambda steps, index: setattr(
        steps[1], "forward", lambda image: image.rotate(index)
    ),
    "a hook": lambda steps, index: steps[3].register_forward_hook(lambda _, __, out: out + 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_dataset_may_edit_its_transform_as_it_runs(edit):
    def load(dataset, index):
        if index % 3 == 2:
            EDITS[edit](dataset.transform.transforms, index)
        return dataset.transform(Image.open(io.BytesIO(PHOTO)))

    def make():
        transform = train_recipe(v1)
        transform.transforms[3] = v1.Normalize([0.4, 0.5, 0.6], torch.tensor([0.2, 0.3, 0.4]))
        return Samples(12, load, transform=transform)

    assert_matches_fork(make, batch_size=1, epochs=1)


def test_a_conversion_inside_random_apply():
    maybe_normalize = v1.RandomApply([v1.Normalize([0.5] * 3, [0.2] * 3)])
    transform = v1.Compose([v1.CenterCrop(9), v1.ToTensor(), maybe_normalize])
    assert_matches_fork(lambda: Samples(12, lambda *_: transform(Image.open(io.BytesIO(PHOTO)))))


def test_draws_follow_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        expected = outcome(train_recipe(v1), PHOTO, 0)
        with hooks.deferred_images():
            assert_same(outcome(train_recipe(v1), PHOTO, 0), expected)
    finally:
        torch.set_default_dtype(torch.float32)
