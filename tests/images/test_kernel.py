"""Batches through the kernel: declined files, threads and memory."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.images.rendering import needs_kernel, render
from tests.pictures import encode, picture, pillow_decode
from threadloader.images.program import Opcode

pytestmark = needs_kernel

CROP = [(Opcode.CROP, 7, 3, 20, 20)]


@pytest.mark.parametrize(
    "source, kind, reason",
    [
        (b"", OSError, "empty"),
        (encode(picture(40, 30))[:-200], OSError, "truncated"),
        (encode(picture(9, 9)), ValueError, "larger than the image"),
        (encode(picture(9, 9), "PNG"), ValueError, "larger than the image"),
    ],
    ids=["empty", "cut", "small", "small PNG"],
)
def test_a_failure_is_named(source, kind, reason):
    with pytest.raises(kind, match=f" it: .*{reason}"):
        render([encode(picture(40, 30)), source], CROP, (20, 20))


def test_a_declined_file_goes_through_pillow_into_its_row():
    jpeg, other = encode(picture(60, 50)), encode(picture(60, 50, seed=1))
    png = encode(pillow_decode(other), "PNG")
    mixed, plain = (render([jpeg, each, each, jpeg], CROP, (20, 20)) for each in (png, other))
    assert np.array_equal(mixed, plain)


def test_threads_do_not_disturb_one_another():
    files = [encode(picture(30 + 9 * seed, 200 - 7 * seed, seed)) for seed in range(16)]

    def batch(side):
        return render(files, [(Opcode.RESIZE, side + 1, 33, 3)], (side + 1, 33)).tobytes()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(batch, range(64))) == list(map(batch, range(64)))


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer holds on to freed memory")
def test_a_huge_photo_leaves_no_huge_scratch_space():
    huge, workers = encode(Image.new("RGB", (5000, 4000), "teal")), 3
    program, together = [(Opcode.RESIZE, 32, 32, 2)], threading.Barrier(workers)

    def on_a_thread_of_its_own(_):
        together.wait(60)
        return render([huge], program, (32, 32))

    before = psutil.Process().memory_info().rss
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(on_a_thread_of_its_own, range(workers)))
        kept = psutil.Process().memory_info().rss - before  # while the threads still live
    assert kept < 5000 * 4000 * 4 / 2
