"""transformers' image processors on a worker against the same on the main thread."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.images.rendering import needs_kernel
from tests.loaders import Samples, assert_matches_fork
from tests.pictures import encode, picture
from threadloader.images import hooks
from threadloader.images.local import STEPS, reporting

pytestmark = needs_kernel

transformers = pytest.importorskip("transformers")

SIZES = [
    {"shortest_edge": 30},
    {"height": 20, "width": 44},
    {"shortest_edge": 30, "longest_edge": 40},
    {"max_height": 35, "max_width": 50},
]


def is_native(processor, files, **options):
    """Once it is sure that the result, or the error, is the processor's own."""

    def outcome():
        images = [Image.open(io.BytesIO(data)) for data in files]
        try:
            batch = processor(images if len(images) > 1 else images[0], **options)
        except Exception as error:
            return type(error)
        rows = [(type(row), np.asarray(row)) for values in batch.values() for row in values]
        layouts = [(kind, row.dtype, row.shape, row.strides, row.tobytes()) for kind, row in rows]
        return type(batch), [*batch], [*map(type, batch.values())], layouts

    expected = outcome()
    with reporting() as report, hooks.deferred_images():
        assert outcome() == expected
    return any(kind == STEPS for kind, _ in report)


def photos(*sizes):
    return [encode(picture(*size)) for size in sizes]


@settings(max_examples=120)
@given(
    st.sampled_from(["CLIPImageProcessor", "CLIPImageProcessorPil"]),
    st.fixed_dictionaries(
        {"size": st.sampled_from(SIZES), "crop_size": st.sampled_from([17, 28])},
        optional={
            "resample": st.integers(0, 3),
            "image_std": st.just([0.2, 0.3, 0.4]),
            **dict.fromkeys(["do_resize", "do_center_crop", "do_rescale"], st.booleans()),
            **dict.fromkeys(["do_normalize", "do_pad"], st.booleans()),
        },
    ),
    st.lists(st.tuples(*[st.integers(1, 120)] * 2), min_size=1, max_size=2),
    st.sampled_from([None, "pt", "pt", "np"]),
)
def test_any_settings(name, settings, sizes, tensors):
    is_native(getattr(transformers, name)(**settings), photos(*sizes), return_tensors=tensors)


@pytest.mark.parametrize("name", ["CLIP", "Siglip", "ViT", "Blip", "DeiT"])
@pytest.mark.parametrize("backend", ["", "Pil"])
def test_the_usual_processors_are_one_call_of_the_kernel(name, backend):
    processor = getattr(transformers, f"{name}ImageProcessor{backend}")()
    assert is_native(processor, photos((90, 70), (50, 80)), return_tensors="pt")


@pytest.mark.parametrize("name", ["ConvNext", "Qwen2VL", "Detr", "Siglip2", "LlavaNext"])
def test_those_with_steps_of_their_own(name):
    assert not is_native(getattr(transformers, f"{name}ImageProcessor")(), photos((90, 70)))


def test_other_modes_and_bad_files():
    processor, image = transformers.CLIPImageProcessor(size=20, crop_size=20), picture(40, 30)
    files = [encode(image.convert(mode), "PNG") for mode in ("L", "P", "RGBA")]
    for data in [*files, encode(image, "PNG", transparency=(1, 2, 3)), encode(image)[:-99]]:
        assert not is_native(processor, [data])


def test_a_dataset_may_edit_its_processor_as_it_runs():
    (data,) = photos((50, 40))

    def load(dataset, index):
        processor = dataset.processor
        processor.size.shortest_edge += index % 3 == 2
        if index == 7:
            processor.center_crop = lambda image, size: image[..., :20, :20]
        return processor(Image.open(io.BytesIO(data)), return_tensors="pt").pixel_values[0]

    kind = transformers.CLIPImageProcessor
    assert_matches_fork(lambda: Samples(16, load, processor=kind(size=20, crop_size=20)))


def test_a_subclass_that_computes_its_settings_runs_as_written():
    class Scheduled(transformers.ViTImageProcessor):
        def _standardize_kwargs(self, **options):
            return super()._standardize_kwargs(**options)

    class Computed(transformers.ViTImageProcessor):
        resample = property(lambda self: 2, lambda self, value: None)

    class Plain(transformers.ViTImageProcessor):
        size = {"height": 20, "width": 20}

    found = [is_native(kind(), photos((40, 30))) for kind in (Scheduled, Computed, Plain)]
    assert found == [False, False, True]
