import ctypes
import multiprocessing
import sys
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import get_worker_info
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.loaders import (
    Samples,
    Shards,
    assert_same,
    draw,
    needs_posix,
    on_a_thread,
    run_script,
    seed_everything,
    worker_threads,
)
from tests.pictures import make_folder, train_recipe
from threadloader import DataLoader, shared, verify
from threadloader.tools.verify.digests import digest


def text(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize(
    "make",
    [
        lambda kind: kind(Samples(20, draw), 3, True, generator=torch.Generator().manual_seed(1)),
        lambda kind: kind(Samples(9, draw), None, True, num_workers=2, persistent_workers=True),
        lambda kind: kind(Shards([5, 9]), 2, num_workers=2),
    ],
)
def test_it_finds_the_same_batches_and_changes_nothing(kind, make):
    def after(verifies):
        seed_everything(0)
        loader = make(kind)
        if verifies:
            report = verify(loader, batches=4)
            assert report.same is True and report.speedup > 0
            assert "The same: 8 batches in 2 epochs" in text(report)
            assert "No training step ran" in text(report)
            assert not worker_threads() and not multiprocessing.active_children()
        return list(loader), draw(None, 0)

    assert_same(after(verifies=True), after(verifies=False))


@needs_posix
def test_a_report_reads_as_a_notebook_cells_value():
    report = verify(DataLoader(range(4)), epochs=1)
    assert repr(report) == str(report) and "The same" in repr(report)


@needs_posix
def test_it_names_the_first_sample_and_field_that_differ():
    def load(dataset, index):
        return torch.ones(99), {"label": index + 100 * (index >= 15 and on_a_thread())}

    report = verify(DataLoader(Samples(20, load), 4, sampler=range(9, 20), num_workers=2))
    assert report.same is False
    assert "epoch 0, batch 1, sample 2 (dataset index 15), field batch[1]['label']" in text(report)
    assert "torch gave 15, threadloader gave 115" in text(report) and "Not found" in text(report)


@needs_posix
def test_it_provokes_a_race_that_one_worker_does_not_show():
    scratch = shared([0])

    def load(dataset, index):
        scratch[0] = index
        for _ in range(2000):
            pass
        return scratch[0]

    before = sys.getswitchinterval()
    report = verify(DataLoader(Samples(400, load), 8, num_workers=1))
    assert report.same is False and "A race" in text(report) and "8 workers" in text(report)
    assert sys.getswitchinterval() == before


@pytest.mark.skipif(sys.platform != "linux", reason="uses the C library's rand()")
def test_a_c_library_with_one_state_for_the_process():
    report = verify(DataLoader(Samples(8, lambda *_: ctypes.CDLL(None).rand()), 2, num_workers=2))
    assert report.same is False and "C library" in text(report)


@needs_posix
def test_a_dataset_that_no_seed_controls():
    report = verify(DataLoader(Samples(4, lambda *_: np.random.default_rng().random())))
    assert report.same is False and "torch's own batches differ" in text(report)


def test_an_image_folder_with_random_crops_is_the_same(tmp_path):
    dataset = ImageFolder(make_folder(tmp_path), train_recipe(v1))
    report = verify(DataLoader(dataset, 4, num_workers=2), batches=2)
    assert report.same is True
    report = verify(DataLoader(dataset, 4, num_workers=2, seed=0), batches=2)
    assert report.same is True and "seed= was left out" in text(report)


@needs_posix
def test_it_times_out_where_torchs_workers_hang():
    dataset = Samples(4, lambda _, index: index if on_a_thread() else time.sleep(999))
    report = verify(DataLoader(dataset, num_workers=2, timeout=2))
    assert report.same is None and report.speedup is None and not multiprocessing.active_children()
    assert "torch's workers hung" in text(report) and "delivered 8 batches" in text(report)


@needs_posix
def test_errors_are_reported():
    report = verify(DataLoader(Samples(4, lambda _, index: 1 / (2 - index))))
    assert report.same is None and text(report).count("ZeroDivisionError") == 2
    report = verify(DataLoader(Samples(4, lambda *_: 0 / (not on_a_thread()))))
    assert report.same is False and "threadloader failed" in text(report)
    assert verify(DataLoader(Samples(0, lambda *_: get_worker_info()))).same is None


def test_a_dataset_that_spawned_workers_cannot_be_given():
    loader = DataLoader(Samples(4, lambda *_: 0), num_workers=1, multiprocessing_context="spawn")
    report = verify(loader)
    assert report.same is None and "pickle" in text(report).lower()
    assert "delivered 8 batches" in text(report)


def test_bad_arguments_are_named():
    for name in ("batches", "epochs"):
        with pytest.raises(ValueError, match=name):
            verify(DataLoader(range(4)), **{name: 0})
    with pytest.raises(TypeError, match="loader"):
        verify(range(4))
    with pytest.raises(TypeError, match="sampler"):
        verify(DataLoader(range(4), sampler=(index for index in range(4))))


@needs_posix
def test_it_uses_processes_after_install():
    source = """
        import threadloader, torch
        from tests.loaders import on_a_thread
        threadloader.install()
        loader = torch.utils.data.DataLoader(range(4), collate_fn=on_a_thread)
        print(threadloader.verify(loader).same)
    """
    assert run_script(source) == "False\n"


class Holder:
    def __init__(self, held):
        self.held = held


LEAVES = [
    lambda n: torch.full((3, 20), n),
    lambda n: torch.full((20,), n).bfloat16(),
    lambda n: torch.eye(3).mul(n).to_sparse(),
    lambda n: np.array([None, n]),
    lambda n: Image.new("L", (9, 9), n),
    lambda n: "x" * 200 + str(n),
    lambda n: {n},
    lambda n: torch.tensor(n),
    np.float32,
]
WRAPPERS = [lambda x: [0, x], lambda x: {"a": x}, lambda x: (x, x, x), Holder]


@settings(max_examples=60)
@given(
    st.sampled_from(LEAVES),
    st.lists(st.sampled_from(WRAPPERS), max_size=4),
    st.sampled_from([None, 3]),
)
def test_digests_are_equal_just_if_the_batches_are(leaf, wrappers, size):
    def batch(number):
        value = leaf(number)
        for wrap in wrappers:
            value = wrap(value)
        return value

    assert digest(batch(1), size) == digest(batch(1), size) != digest(batch(2), size)
