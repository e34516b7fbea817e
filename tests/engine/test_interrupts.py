"""Ctrl-C at every point of an epoch at which Python can deliver it."""

import gc
import os
import sys
import threading
from contextlib import suppress
from itertools import count

import pytest
import torch
from torch.utils.data import TensorDataset

from tests.loaders import Samples, eventually, worker_threads
from threadloader import DataLoader
from threadloader.interrupts import run_uninterrupted

_OURS = map(os.path.normpath, ["threadloader/engine", "threadloader/interrupts"])
_WATCHED = (*_OURS, "threading.py", "weakref.py")


def interrupt(function, point):
    """Python looks for signals as a function starts, and after each call into C. Returns whether
    `function` had that many such points."""
    passed = 0

    def profile(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and any(n in frame.f_code.co_filename for n in _WATCHED):
            passed += 1
            if passed == point:
                raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            function()
        finally:
            sys.setprofile(None)
    return passed >= point


@pytest.fixture
def deaths(monkeypatch):
    gc.collect()
    monkeypatch.setattr(threading, "excepthook", (found := []).append)
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # Ctrl-C inside a finalizer
    return found


@pytest.mark.parametrize("use", [list, lambda loader: next(iter(loader))], ids=["all", "break"])
def test_no_worker_dies_and_no_thread_stays(deaths, use):
    loader = DataLoader(TensorDataset(torch.arange(2)), num_workers=2, seed=0)
    for point in count(1):
        if not interrupt(lambda: use(loader), point):
            break
        assert eventually(lambda: not worker_threads()) and not deaths, point
    assert point > 100


def test_persistent_workers_give_the_next_epoch_in_full(deaths):
    loader = DataLoader(Samples(2), None, num_workers=2, persistent_workers=True, timeout=20)
    for point in count(1):
        if not interrupt(lambda: (list(loader), list(loader), loader.close()), point):
            break
        assert list(loader) == [0, 1], point
        loader.close()
        assert eventually(lambda: not worker_threads()) and not deaths, point
    assert point > 100


def test_a_shielded_steps_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_uninterrupted(lambda: 1 / 0)
