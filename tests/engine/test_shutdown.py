"""The limits here only tell an exit from a hang; perf/endings.py times it."""

import gc
import os
import random
import signal
import sys
import threading
import weakref
from contextlib import suppress
from itertools import islice

import psutil
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.loaders import Samples, Shards, eventually, start_script, worker_threads
from tests.pictures import make_folder, train_recipe
from threadloader import DataLoader
from threadloader.batches.host import HostMemory

WINDOWS = sys.platform == "win32"
INTERRUPTED = 0xC000013A if WINDOWS else -signal.SIGINT

SCRIPT = """
    import atexit, os, signal, threading, time, torch
    from threadloader import DataLoader, shared

    signal.signal(signal.SIGINT, signal.default_int_handler)
    atexit.register(print, "handlers ran")
    stuck, small, large = shared(threading.Event()), torch.ones(64, 64), torch.ones(2500, 2500)

    class Slow:
        def __del__(self, sleep=time.sleep):
            sleep({finalising})

    class Stuck:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            while index == 1:
                stuck.set()
                {hang}
            return index

    slow = Slow()
    batches = iter(DataLoader(Stuck(), num_workers=2))
    next(batches), stuck.wait()
    os.write(1, b"ready")
    if os.name == "nt" and {ending!r} != "pass":  # no other process can send it one there
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    {ending}
"""


@pytest.mark.parametrize(
    "hang, ending, finalising",
    [
        ("time.sleep(3600)", "pass", 0),
        ("small @ small", "pass", 0),
        ("time.sleep(3600)", "next(batches)", 0),
        ("small @ small", "next(batches)", 0),
        # One long native call, which returns while the interpreter is being torn down.
        ("torch.linalg.matrix_power(large, 32)", "pass", 4),
    ],
)
def test_a_stuck_worker_neither_hangs_nor_aborts_the_exit(hang, ending, finalising):
    process = start_script(SCRIPT.format(hang=hang, ending=ending, finalising=finalising))
    try:
        assert os.read(process.stdout.fileno(), 5) == b"ready"  # a buffer would take more
        if ending != "pass" and not WINDOWS:
            process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == (0 if ending == "pass" else INTERRUPTED), errors
    assert output == "handlers ran\n"


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("taken", [1, 99])
def test_buffers_go_with_the_loader_and_need_no_collector(tmp_path, monkeypatch, native, taken):
    blocks, find = [], HostMemory._find
    dataset = ImageFolder(make_folder(tmp_path), train_recipe(v1, 128))

    def watched(*args):
        blocks.append(weakref.ref(block := find(*args)))
        return block

    monkeypatch.setattr(HostMemory, "_find", watched)
    gc.disable()
    try:
        list(islice(DataLoader(dataset, 4, num_workers=2, native=native), taken))
        assert blocks and eventually(lambda: all(block() is None for block in blocks), 3)
    finally:
        gc.enable()


def test_many_short_epochs_with_breaks_and_errors_leave_nothing_behind(tmp_path):
    def sometimes_fails(dataset, index):
        return torch.ones(70_000) * (1 // int(random.random() > 0.1))

    datasets = [
        Samples(8, sometimes_fails),
        Shards([3, 5]),
        TensorDataset(torch.zeros(8, 99)),
        ImageFolder(make_folder(tmp_path, 6), train_recipe(v1, 128)),
    ]
    choose, process = random.Random(0), psutil.Process()

    def churn(epochs):
        loaders = [
            DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent)
            for dataset in datasets
            for persistent in (False, True)
        ]
        for _ in range(epochs):
            with suppress(ZeroDivisionError):
                for _ in choose.choice(loaders):
                    if choose.random() < 0.2:
                        break
        del loaders
        gc.collect()
        assert eventually(lambda: not worker_threads())
        handles = process.num_handles() if WINDOWS else process.num_fds()
        return threading.active_count(), handles, len(gc.get_objects())

    before, after = churn(100), churn(400)
    assert after[:2] == before[:2] and after[2] - before[2] < 300
