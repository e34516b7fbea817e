"""Datasets and checks that the loader's tests share."""

import os
import random
import subprocess
import sys
import textwrap
import threading
import time
from collections import UserList
from collections.abc import Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from threadloader import DataLoader

ON_OPENING_A_FOLDER = PermissionError if os.name == "nt" else IsADirectoryError
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, links, pipes or limits")


class Samples(Dataset):
    """Sample i is load(self, i)."""

    def __init__(self, count, load=lambda self, index: index, **attributes):
        self.count, self.load = count, load
        vars(self).update(attributes)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(self, index)


def draw(dataset, index):
    return index, random.random(), np.random.rand(), torch.rand(2)


class Shards(IterableDataset):
    """Worker w streams sizes[w] samples, each with random draws."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else 0
        indices = [100 * worker + index for index in range(self.sizes[worker])]
        random.shuffle(indices)
        return (draw(self, index) for index in indices)


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def assert_same(ours, theirs):
    """Equal in every type, stride and bit."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor | np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours == theirs).all()
    elif isinstance(ours, Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple | UserList):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    else:
        assert ours == theirs


def forked_loader(*args, **options):
    if options.get("num_workers"):
        if not hasattr(os, "fork"):
            pytest.skip("needs torch's forked workers to compare with")
        options["multiprocessing_context"] = "fork"
    return torch.utils.data.DataLoader(*args, **options)


def assert_matches_fork(make, epochs=2, stop_after=None, **options):
    """`make()` gives a dataset, or it and further options. The loop draws numbers of its own."""

    def run(kind):
        seed_everything(7)
        made = make()
        dataset, more = made if isinstance(made, tuple) else (made, {})
        loader, seen = kind(dataset, **{"batch_size": 2, "num_workers": 2, **options, **more}), []
        for epoch in range(epochs):
            for number, batch in enumerate(loader):
                seen.append((batch, draw(None, number)))
                if epoch == 0 and number == stop_after:
                    break
        return seen, draw(None, 0)

    assert_same(run(DataLoader), run(forked_loader))


@contextmanager
def as_rank(rank, ranks):
    """Inside a default process group whose other ranks are only imagined."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    hook = sys.excepthook  # which each group wraps
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
        sys.excepthook = hook


def on_ranks(ranks, function):
    """Calls `function()` as each rank in turn."""
    results = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            results.append(function())
    return results


def on_a_thread(*_):
    """Whether a worker of ours runs this, and not a process or the loop."""
    return threading.current_thread().name.startswith("threadloader")


def worker_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("threadloader")]


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def start_script(source):
    """In a new interpreter, for what concerns a whole process."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(source):
    process = start_script(source)
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output
