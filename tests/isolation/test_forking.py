import multiprocessing
import threading
import time

import pytest

from tests.loaders import Samples, forked_loader, needs_posix
from threadloader import DataLoader
from threadloader.isolation import forking

pytestmark = [needs_posix, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


def fork(target):
    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    child.start()
    child.join(30)
    return child.exitcode


@pytest.mark.parametrize("batch_size", [1, 5000])
def test_a_child_inherits_no_lock_from_a_sample(batch_size):
    lock, started = threading.Lock(), threading.Event()

    def load(dataset, index):
        with lock:
            started.set()
            time.sleep(0.01)
        return index

    batches = iter(
        DataLoader(Samples(10_000, load), batch_size, num_workers=2, prefetch_factor=999)
    )
    assert started.wait(30)
    assert [fork(lambda: exit(lock.locked())) for _ in range(3)] == [0] * 3
    assert list(forked_loader(Samples(2, load), None, num_workers=2, timeout=30)) == [0, 1]
    assert batch_size > 1 or [next(batches) for _ in range(20)] == list(range(20))


def test_a_stuck_sample_delays_one_fork_and_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(forking, "_WAIT_SECONDS", 0.2)
    started, release = threading.Event(), threading.Event()
    batches = iter(
        DataLoader(Samples(1, lambda *_: started.set() or release.wait(60)), num_workers=1)
    )
    assert started.wait(30)
    assert fork(lambda: None) == fork(lambda: None) == 0
    assert caplog.text.count("still inside a sample") == 1
    release.set()
    assert list(batches) == [True]


def test_workers_that_fork_do_not_wait_for_each_other(caplog):
    dataset = Samples(6, lambda *_: fork(lambda: None))
    assert list(DataLoader(dataset, None, num_workers=2)) == [0] * 6
    assert not caplog.text
