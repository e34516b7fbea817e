"""Batches through the kernel: failures stay with their sample, and memory does not linger."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.images.rendering import assemble, needs_kernel, render
from tests.loaders import ON_OPENING_A_FOLDER
from tests.pictures import encode, picture, pillow_decode
from threadloader.images import kernel
from threadloader.images.program import Opcode
from threadloader.transforms.operations import Resample

pytestmark = needs_kernel

RANDOM_CROP = [(Opcode.RANDOM_CROP, 20, 20)]


def test_each_failure_is_named_and_spares_its_neighbours(tmp_path):
    good = encode(picture(40, 30))
    (tmp_path / "empty").touch()
    bad = {
        1: (str(tmp_path / "absent"), FileNotFoundError, "No such file"),
        2: (str(tmp_path / "empty"), OSError, "empty"),
        3: (str(tmp_path), ON_OPENING_A_FOLDER, "directory" if os.name == "posix" else "denied"),
        5: ("nul\0byte", OSError, "null"),
        6: (good[:-200], OSError, "truncated"),
        7: (encode(picture(9, 9)), ValueError, "larger than the image"),
        8: (encode(picture(9, 9), "PNG"), ValueError, "larger than the image"),
    }
    sources = [bad[offset][0] if offset in bad else good for offset in range(10)]
    out = np.zeros((10, 3, 20, 20), np.uint8)
    programs, options = (assemble(RANDOM_CROP),) * 10, kernel.Options("sample {}".format)
    table = kernel.IDENTITY_TABLE
    failures = dict(kernel.render(tuple(sources), programs, out, False, table, options))
    assert failures.keys() == bad.keys()
    for offset, (_, kind, reason) in bad.items():
        assert isinstance(failures[offset], kind)
        assert f"sample {offset}:" in str(failures[offset]) and reason in str(failures[offset])
    expected = render([good] * 10, RANDOM_CROP, (20, 20)).transpose(0, 3, 1, 2)
    assert np.array_equal(out[[0, 4, 9]], expected[[0, 4, 9]])


def test_a_declined_file_gets_the_draws_of_its_position():
    jpeg = encode(picture(60, 50))
    png = encode(pillow_decode(jpeg), "PNG")
    mixed, plain = (
        render(sources, RANDOM_CROP, (20, 20), key=3, position=11)
        for sources in ([jpeg, png, png, jpeg, png], [jpeg] * 5)
    )
    assert np.array_equal(mixed, plain)


def test_threads_do_not_disturb_one_another():
    files = [encode(picture(30 + 9 * seed, 200 - 7 * seed, seed)) for seed in range(16)]
    program = [(Opcode.RANDOM_AREA, 0.1, 1, 0.5, 2), Resample(33, 33, "bicubic").encode(False)]

    def batch(key):
        return render(files, program, (33, 33), key).tobytes()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(batch, range(64))) == list(map(batch, range(64)))


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer holds on to freed memory")
def test_a_huge_photo_leaves_no_huge_scratch_space():
    huge, workers = encode(Image.new("RGB", (5000, 4000), "teal")), 3
    program, together = [Resample(32, 32, "bilinear").encode(False)], threading.Barrier(workers)

    def on_a_thread_of_its_own(_):
        together.wait(60)
        return render([huge], program, (32, 32))

    before = psutil.Process().memory_info().rss
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(on_a_thread_of_its_own, range(workers)))
        kept = psutil.Process().memory_info().rss - before  # while the threads still live
    assert kept < 5000 * 4000 * 4 / 2
