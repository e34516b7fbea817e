"""What the tests of all frameworks share."""

import io
import os
import socket
import sys
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

import torch

from tests.loaders import Samples, assert_same, seed_everything
from threadloader import install

ROOT = Path(__file__).parents[2]


@contextmanager
def no_processes():
    with mock.patch.object(BaseProcess, "start", side_effect=AssertionError("a process started")):
        yield


class Installed:
    """A loader whose epochs run under install()."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        with install():
            yield from self.loader


def noisy(dataset, index):
    if index in getattr(dataset, "broken", ()):
        raise OSError("unreadable")
    return torch.tensor([index, torch.randint(1 << 30, ())])


def numbers(count=12, **attributes):
    """Each sample is its index and a random draw."""
    return Samples(count, noisy, **attributes)


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


def indices(batches):
    return [index for index, _ in rows(batches)]


def assert_same_as_forked(make, threaded, epochs=2):
    """`make()` builds a loader that forks, and `threaded()` its twin. Gives the twin's epochs."""

    def run(build):
        seed_everything(3)
        loader = build()
        return [list(loader) for _ in range(epochs)]

    with no_processes():
        ours = run(threaded)
    assert_same(ours, run(make))
    return ours


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def child_environment(**more):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    fixed = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    return os.environ | fixed | {name: str(value) for name, value in more.items()}
