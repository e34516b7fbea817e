"""A Compose on a worker against the same Compose on the main thread."""

import io
import random
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.images import augmentations, recipes
from tests.images.augmentations import BICUBIC, BILINEAR, NEAREST
from tests.images.rendering import needs_kernel
from tests.loaders import Samples, assert_matches_fork, assert_same
from tests.pictures import encode, picture, train_recipe
from threadloader.images import hooks
from threadloader.images.image import DeferredImage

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


@pytest.mark.parametrize(
    "make, name, value",
    [
        (lambda: v1.ColorJitter(0.2), "hue", (0.0, 0.0)),
        (lambda: v2.ColorJitter(0.2), "contrast", (1.0, 1.0)),
        (lambda: v1.ColorJitter(0.2), "contrast", 0.5),
        (lambda: v1.RandomResizedCrop(9), "size", 20),
        (lambda: v2.RandomResizedCrop(9), "size", [20]),
        (lambda: v1.CenterCrop(9), "size", (20.5, 30.5)),
        (lambda: v1.CenterCrop(9), "size", (20.0, 30.0)),
        (lambda: v1.Resize(9), "size", (20.0, 30.0)),
        (lambda: v1.RandomRotation(9), "degrees", 20),
    ],
)
def test_a_setting_that_a_constructor_would_read_otherwise(make, name, value):
    step = make()
    setattr(step, name, value)
    transform = v1.Compose([v1.RandomHorizontalFlip(1), step])
    expected = outcome(transform, PHOTO, 0)
    with hooks.deferred_images():
        assert_same(outcome(transform, PHOTO, 0), expected)


def test_a_subclass_of_image_keeps_its_methods():
    class Negative(Image.Image):
        def crop(self, box):
            return super().crop(box).point(lambda level: 255 - level)

        def resize(self, *arguments):
            return super().resize(*arguments).point(lambda level: 255 - level)

    image = picture(40, 30)
    image.__class__ = Negative
    for transform in (v1.Compose([v1.CenterCrop(9)]), v1.Compose([v1.Resize(9)])):
        expected = transform(image).tobytes()
        with hooks.deferred_images():
            assert transform(image).tobytes() == expected


def test_a_small_crop_does_not_copy_a_decoded_image(monkeypatch):
    image, transform = picture(400, 300), v1.Compose([v1.CenterCrop(9), v1.ToTensor()])
    copies, copy_of = [], DeferredImage.copy_of
    with hooks.deferred_images():
        transform(image)  # with its trials
        spy = lambda *arguments: copies.append(copy_of(*arguments)) or copies[-1]  # noqa: E731
        monkeypatch.setattr(DeferredImage, "copy_of", spy)
        transform(image)
    assert [each.size for each in copies] == [(9, 9)]


def test_a_step_that_does_nothing_does_not_load_the_file():
    transform = v1.Compose([v1.RandomHorizontalFlip(0), v1.RandomGrayscale(0)])
    with hooks.deferred_images():
        assert transform(Image.open(io.BytesIO(PHOTO[: len(PHOTO) - 200]))).size == (83, 61)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("library", [v1, v2])
def test_the_draws_of_a_call_that_fails_count(library, workers):
    steps = [library.RandomApply([library.Resize(90)]), library.RandomCrop(70), library.ToTensor()]

    def tries(dataset, index):
        for count in range(50):
            with suppress(ValueError):
                return library.Compose(steps)(Image.open(io.BytesIO(PHOTO))), count

    assert_matches_fork(lambda: Samples(8, tries), num_workers=workers)


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("size, ratio", [((2, 50), (5, 6)), ((50, 1), (0.2, 0.5))])
def test_an_empty_crop_is_torchvisions(library, size, ratio):
    transform = library.Compose([library.RandomResizedCrop(8, ratio=ratio), library.ToTensor()])
    expected = outcome(transform, data := encode(picture(*size)), 0)
    with hooks.deferred_images():
        assert_same(outcome(transform, data, 0), expected)


def test_an_edit_to_a_classs_table_of_operations_ends_its_plan(monkeypatch):
    transform = v2.Compose([v2.Resize((20, 20)), v2.TrivialAugmentWide(), v2.ToImage()])

    def make():
        return Samples(12, lambda dataset, index: transform(Image.open(io.BytesIO(PHOTO))))

    assert_matches_fork(make)
    menu = dict(v2.TrivialAugmentWide._AUGMENTATION_SPACE)
    del menu["Solarize"]
    monkeypatch.setattr(v2.TrivialAugmentWide, "_AUGMENTATION_SPACE", menu)
    assert_matches_fork(make)
