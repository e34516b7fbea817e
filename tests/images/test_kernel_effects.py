"""The kernel's effects against Pillow, on every instruction set."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps

from tests.images.rendering import needs_kernel
from tests.pictures import RESIZE_SLACK
from threadloader.images import kernel
from threadloader.images.image import DeferredImage
from threadloader.images.probes import ENHANCERS
from threadloader.transforms.effects import kinds, pillow

pytestmark = [
    needs_kernel,
    pytest.mark.skipif(RESIZE_SLACK > 0, reason="Pillow-SIMD rounds these otherwise"),
]


@st.composite
def images(draw):
    rng, sides = np.random.default_rng(draw(st.integers(0, 999))), st.integers(1, 90)
    pixels = rng.integers(0, 256, (draw(sides), draw(sides), 3), dtype=np.uint8)
    pixels //= draw(st.sampled_from([1, 1, 2, 40]))  # where ties and greys are common
    return Image.fromarray(pixels).convert(draw(st.sampled_from(["RGB", "RGB", "L"])))


def assert_equal(image, ours, theirs):
    for name in kernel._kernel.instruction_sets():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernel, "INSTRUCTION_SET", name)
            assert ours(DeferredImage.copy_of(image)).to_array().tobytes() == theirs.tobytes(), name


tenths = st.integers(-30, 30).map(lambda count: count / 10)


@settings(max_examples=200)
@given(images(), st.sampled_from([*ENHANCERS]), st.floats(-1, 3) | tenths | st.just(1e9))
def test_enhancing(image, kind, factor):
    theirs = kind(image).enhance(factor)
    assert_equal(image, lambda pixels: pixels.enhance(ENHANCERS[kind], factor), theirs)


@given(images())
def test_histograms(image):
    assert_equal(image, DeferredImage.autocontrast, ImageOps.autocontrast(image))
    assert_equal(image, DeferredImage.equalize, ImageOps.equalize(image))


@given(images(), st.floats(0, 4) | st.floats(0, 200), st.booleans())
def test_blurs(image, radius, is_gaussian):
    theirs = image.filter(
        (ImageFilter.GaussianBlur if is_gaussian else ImageFilter.BoxBlur)(radius)
    )
    assert_equal(image, lambda pixels: pixels.blur(radius, is_gaussian), theirs)


@settings(max_examples=400)
@given(
    images(),
    st.tuples(st.integers(1, 150), st.integers(1, 40)),
    st.tuples(*[st.floats(-2, 2) | tenths | st.sampled_from([0, 1])] * 6),
    st.sampled_from([0, 2, 3]),
)
def test_warps(image, size, numbers, resample):
    matrix, fill = [*np.multiply(numbers, [1, 1, 20] * 2)], (1, 2, 3) if image.mode == "RGB" else 7
    theirs = image.transform(size, 0, matrix, resample, fillcolor=fill)
    assert_equal(image, lambda pixels: pixels.transform(size, 0, matrix, resample, fill), theirs)


@settings(max_examples=400)
@given(
    images(),
    st.tuples(st.integers(1, 99), st.integers(1, 99)),
    st.sampled_from(Image.Resampling),
    st.none() | st.tuples(*[st.floats(0, 0.45)] * 4),
)
def test_resizes(image, size, resample, margins):
    box = (0, 0, *image.size)
    if margins and resample:
        box = tuple(np.abs(np.subtract([0, 0, 1, 1], margins)) * (image.size * 2))
    theirs = image.resize(size, resample, box)
    assert_equal(image, lambda pixels: pixels.resize(size, resample, box), theirs)


@pytest.mark.parametrize("turns", [0.07, -0.31])
def test_hue_of_every_colour(turns):
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(16, 1024, 1024, 4)
    for part in colours:
        theirs = pillow.apply(kinds.Hue(turns), Image.fromarray(part[..., :3]))
        ours = DeferredImage.of_pixels(part).turn_hue(kinds.Hue(turns).steps)
        assert ours.to_array().tobytes() == theirs.tobytes()
