"""timm's transforms on a worker against the same on the main thread."""

import io
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.images.rendering import needs_kernel
from tests.loaders import assert_same, seed_everything
from tests.pictures import RESIZE_SLACK, encode, picture
from threadloader.images import hooks
from threadloader.images.local import STEPS, reporting

pytestmark = needs_kernel

timm_data = pytest.importorskip("timm.data")


@settings(max_examples=60)
@given(
    st.fixed_dictionaries(
        {
            "is_training": st.booleans(),
            "interpolation": st.sampled_from(["bilinear", "bicubic", "random"]),
            "auto_augment": st.sampled_from([None, "rand-m9-mstd0.5-inc1", "rand-n3-t3aw", "v0"]),
            "scale": st.sampled_from([None, (0.001, 0.002), (2, 3)]),
            "re_prob": st.sampled_from([0, 0.5]),
            "use_prefetcher": st.booleans(),
        }
    ),
    st.tuples(*[st.integers(1, 90)] * 2),
    st.integers(0, 99),
)
def test_gives_timms_very_results_and_draws(options, size, seed):
    if not options["is_training"]:
        options["interpolation"] = "bicubic"
    transform, data = timm_data.create_transform(24, **options), encode(picture(*size))

    def outcome():
        seed_everything(seed)
        results = [transform(Image.open(io.BytesIO(data)).convert("RGB")) for _ in range(8)]
        return results, random.random(), np.random.rand(), torch.rand(1)

    expected = outcome()
    with reporting() as report, hooks.deferred_images():
        assert_same(outcome(), expected)
    plans = " ".join(text for kind, text in report if kind == STEPS)
    assert RESIZE_SLACK or ("native: RandomResizedCropAnd" in plans) == options["is_training"]
