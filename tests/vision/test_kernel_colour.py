import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional

from tests.pictures import RESIZE_SLACK
from tests.vision.rendering import needs_kernel
from threadloader.vision import kernel
from threadloader.vision.kernel import Recolouring, recolour

pytestmark = needs_kernel


@given(
    st.integers(1, 700), st.floats(0, 3) | st.just(1e9), st.floats(-0.5, 0.5), st.integers(0, 99)
)
def test_every_instruction_set_gives_torchvisions_pixels(width, factor, turns, seed):
    if RESIZE_SLACK:  # Pillow-SIMD rounds the grey of a row's last few pixels another way
        width += -width % 4
    pixels = np.random.default_rng(seed).integers(0, 256, (3, width, 3), dtype=np.uint8)
    pixels[1] //= 40  # where ties and greys are common
    image = Image.fromarray(pixels)
    cases = [
        (Recolouring.CONTRAST, factor, functional.adjust_contrast(image, factor)),
        (Recolouring.SATURATION, factor, functional.adjust_saturation(image, factor)),
        (Recolouring.HUE, int(turns * 255) % 256, functional.adjust_hue(image, turns)),
    ]
    for name in kernel._kernel.instruction_sets():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernel, "INSTRUCTION_SET", name)
            for kind, amount, expected in cases:
                assert np.array_equal(recolour(pixels, kind, amount), expected), (name, kind)


@pytest.mark.parametrize(
    "wrong",
    [
        {"out": bytearray(3)},
        {"pixels": bytes(7), "out": bytearray(7)},
        {"kind": 3},
        {"kind": -1},
        {"amount": float("nan")},
        {"amount": 1e30},
        {"luma": (2**31 - 1,) * 3},
        {"luma": (-1, 0, 0)},
        {"instruction_set": "none"},
    ],
)
def test_wrong_arguments_are_refused(wrong):
    right = {"pixels": bytes(6), "out": bytearray(6), "kind": 0, "amount": 1.0, "luma": (1, 1, 1)}
    with pytest.raises(ValueError):
        kernel._kernel.recolour(*(right | {"instruction_set": "scalar"} | wrong).values())
