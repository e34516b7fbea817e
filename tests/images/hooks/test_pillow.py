"""Pending images against Pillow itself. This file needs neither torchvision nor OpenCV."""

from collections import Counter

import pytest
from PIL import ImageFile

from tests.fuzzing import rounds
from tests.images.hooks import calls
from tests.images.rendering import needs_kernel
from threadloader.images import hooks, kernel
from threadloader.images.local import BY_KERNEL, reporting

pytestmark = needs_kernel


@pytest.mark.parametrize("tolerant", [False, True], ids=["strict", "LOAD_TRUNCATED_IMAGES"])
def test_random_sequences_of_calls_give_pillows_results_and_errors(tmp_path, monkeypatch, tolerant):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerant)
    files, outcomes = calls.files(), Counter()
    kernel.progress().take_operations()
    with reporting() as report:
        for rng in rounds(300 if tolerant else 1500):
            seed, length = int(rng.integers(1 << 62)), rng.choice([2, 6, 20])
            theirs = calls.Program(seed, files, tmp_path).run(length)
            with hooks.deferred_images():
                ours = calls.Program(seed, files, tmp_path).run(length)
            for step, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
                assert mine == other, (seed, step, [each[0] for each in theirs[:step]])
            outcomes.update(str(each[1])[:16] for each in theirs[:-1])
    assert outcomes["(<class 'OSError"] > 10 and outcomes["(<class 'ValueEr"] > 10
    assert report[BY_KERNEL] > 100 and {"crop", "warp"} <= {*kernel.progress().take_operations()}
