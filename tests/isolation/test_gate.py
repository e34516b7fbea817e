"""Forks, the loop's changes to the process, turns and refusals."""

import ctypes
import multiprocessing
import os
import signal
import sqlite3
import threading
import time

import pytest
import torch
from PIL import ImageFile
from torch.utils.data import IterableDataset

from tests.loaders import Samples, assert_matches_fork, forked_loader, needs_posix, run_script
from threadloader import DataLoader, shared
from threadloader.isolation import gate, libraries
from threadloader.isolation.current import current

pytestmark = [needs_posix, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


def fork(target):
    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    child.start()
    child.join(30)
    return child.exitcode


@pytest.mark.parametrize("batch_size", [1, 5000])
def test_a_child_inherits_no_lock_from_a_sample(batch_size):
    lock, started = threading.Lock(), shared(threading.Event())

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
    monkeypatch.setattr(gate, "_FORK_SECONDS", 0.2)
    started, release = shared(threading.Event()), shared(threading.Event())
    batches = iter(
        DataLoader(Samples(1, lambda *_: started.set() or release.wait(60)), num_workers=1)
    )
    assert started.wait(30)
    assert fork(lambda: None) == fork(lambda: None) == 0
    assert caplog.text.count("still inside a sample") == 1
    release.set()
    assert list(batches) == [True]


def test_a_child_does_not_free_a_librarys_values_for_the_workers(monkeypatch, tmp_path):
    """PyAV keeps a scaler for each thread, which hangs if it is freed without its own threads."""
    parent, mark = os.getpid(), tmp_path / "freed"

    class Scaler:
        def __del__(self, getpid=os.getpid):
            if current.worker_info is None and getpid() != parent:
                mark.touch()

    scalers, kind = shared(threading.local()), shared(Scaler)
    monkeypatch.setattr(ImageFile, "scalers", scalers, raising=False)
    dataset = Samples(1, lambda *_: setattr(scalers, "scaler", kind()) or 0)
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True)
    assert list(loader) == [0]
    assert fork(lambda: None) == 0
    assert not mark.exists()


def test_workers_that_fork_do_not_wait_for_each_other(caplog):
    dataset = Samples(6, lambda *_: fork(lambda: None))
    assert list(DataLoader(dataset, None, num_workers=2)) == [0] * 6
    assert not caplog.text


def slowly(read):
    return lambda *_: (read(), time.sleep(0.002), read())[::2]


@pytest.mark.parametrize("around_next", [False, True])
def test_the_loops_default_dtype_reaches_no_sample(around_next, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    dataset = Samples(40, slowly(lambda: str(torch.ones(1).dtype)))
    for sample in DataLoader(dataset, None, num_workers=2):
        assert sample == ["torch.float32"] * 2
        torch.set_default_dtype(torch.bfloat16)
        time.sleep(0.002)
        assert torch.get_default_dtype() is torch.bfloat16
        if not around_next:
            torch.set_default_dtype(torch.float32)


def test_nor_does_its_directory(tmp_path, monkeypatch):
    start = os.getcwd()
    batches = iter(DataLoader(Samples(20, slowly(os.getcwd)), None, num_workers=2))
    monkeypatch.chdir(tmp_path)
    assert {(*sample, os.getcwd()) for sample in batches} == {(start, start, str(tmp_path))}


def test_nor_does_its_tracing():
    class Slow(torch.nn.Module):
        def forward(self, values):
            time.sleep(0.02)
            return values + 1

    dataset = Samples(40, slowly(lambda: torch.nn.Module.__call__.__name__))
    for sample in DataLoader(dataset, None, num_workers=2, prefetch_factor=20):
        assert sample == [torch.nn.Module.__call__.__name__] * 2
        torch.fx.symbolic_trace(Slow())


def test_a_sample_that_outlasts_a_change_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(gate.changing.__wrapped__, "__defaults__", (0.05,))
    started, release = shared(threading.Event()), shared(threading.Event())
    batches = iter(
        DataLoader(Samples(1, lambda *_: started.set() or release.wait(9)), num_workers=1)
    )
    assert started.wait(30)
    monkeypatch.chdir(tmp_path)
    release.set()
    with pytest.raises(RuntimeError, match="changed the working directory during a sample"):
        next(batches)


class Overlap:
    """Counts the samples that run at once, and those that run beside the loop's step."""

    def __init__(self):
        self.inside, self.most = [], 0

    def visit(self):
        self.inside.append(1)
        time.sleep(0.002)
        self.most = max(self.most, len(self.inside))
        self.inside.pop()
        return 0


def flag_for_a_moment():
    assert ImageFile.LOAD_TRUNCATED_IMAGES is False
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    time.sleep(0.001)
    ImageFile.LOAD_TRUNCATED_IMAGES = False


def connection_with_a_function(**options):
    connection = sqlite3.connect("", **options)
    connection.create_function("one", 0, lambda: 1)
    return connection


def overlap_of(use, **attributes):
    overlap = shared(Overlap())
    dataset = Samples(24, lambda s, _: (use(s), overlap.visit())[1], **attributes)
    loader = DataLoader(dataset, 2, num_workers=3)
    for _ in range(2):
        for _ in loader:
            overlap.visit()
    return overlap.most, loader


@pytest.mark.parametrize(
    "use, make, named",
    [
        (lambda s: s.it, lambda: connection_with_a_function(check_same_thread=False), "dataset.it"),
        (lambda s: ctypes.CDLL(None).abs(1), object, "ctypes"),
        (lambda s: os.dup2(1, 1), object, "dup2"),
    ],
)
def test_turns_with_one_warning(use, make, named):
    with pytest.warns(UserWarning, match=named) as said:
        most, loader = overlap_of(use, it=make())
    assert most == 1 and sum("turns" in str(each.message) for each in said) == 1
    assert named in loader.stats().turns and named in str(loader.stats())
    assert named in loader.explain() and loader.stats().bound_by == "turns"


@pytest.mark.filterwarnings("ignore:Workers take turns")
def test_turns_may_begin_while_a_lock_is_held():
    def use(dataset):
        for _ in range(2):
            with dataset.lock:
                time.sleep(0.002)
                ctypes.CDLL(None).abs(1)
            time.sleep(0.001)

    assert overlap_of(use, lock=threading.Lock())[0] == 1


def test_a_librarys_flag_is_set_in_turns():
    with pytest.warns(UserWarning, match="LOAD_TRUNCATED_IMAGES"):
        assert overlap_of(lambda _: flag_for_a_moment())[0] == 1


@pytest.mark.filterwarnings("ignore:Workers take turns")
def test_a_workers_settings_are_its_own(tmp_path):
    def start(worker):
        if worker:
            ImageFile.LOAD_TRUNCATED_IMAGES = True
            torch.set_default_dtype(torch.float64)
            os.chdir(tmp_path)

    def settings(*_):
        return ImageFile.LOAD_TRUNCATED_IMAGES, str(torch.get_default_dtype()), os.getcwd()

    before = settings()
    assert_matches_fork(lambda: Samples(8, settings), worker_init_fn=start)
    assert settings() == before


def test_compiled_code_of_an_unlisted_package_until_it_is_declared(monkeypatch, recwarn):
    shapely = pytest.importorskip("shapely")
    monkeypatch.setattr(libraries, "declared", set())
    with pytest.warns(UserWarning, match=r'shared\("shapely"\)'):
        assert overlap_of(lambda _: shapely.Point(0, 0).buffer(1).area)[0] == 1
    assert shared("shapely") == "shapely"
    most, loader = overlap_of(lambda _: shapely.Point(0, 0).buffer(1).area)
    assert most > 1 and loader.stats().turns is None


def test_a_package_that_samples_do_not_use_is_no_reason():
    shapely = pytest.importorskip("shapely")
    assert overlap_of(lambda s: s.count < 0 and shapely.Point(0, 0))[1].stats().turns is None


def alarm():
    signal.signal(signal.SIGALRM, lambda *_: None)


def swallowed(use):
    def load(dataset, index):
        try:
            use(dataset)
        except BaseException:
            return -1
        return index

    return load


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    "use, make, named",
    [
        (lambda s: alarm(), object, "signal.signal"),
        (lambda s: signal.alarm(9), object, "signal.alarm"),
        (lambda s: next(s.it), lambda: (x for x in "ab"), "dataset.it is a generator"),
        (lambda s: next(s.it), lambda: map(str, (x for x in "ab")), "is a generator"),
        (lambda s: s.it.execute("select 1"), connection_with_a_function, "check_same_thread"),
    ],
)
def test_a_refusal_ends_the_epoch_although_it_is_caught(use, make, named, on_error):
    dataset = Samples(8, swallowed(use), it=make())
    batches = iter(DataLoader(dataset, 2, num_workers=2, on_error=on_error))
    with pytest.raises(RuntimeError, match=named):
        next(batches)
    assert list(batches) == []


def test_also_by_a_dataset_that_tries_again_for_ever():
    source = """
        import signal
        from tests.loaders import Samples
        from threadloader import DataLoader

        def load(dataset, index):
            while True:
                try:
                    return signal.alarm(5)
                except:
                    pass

        try:
            list(DataLoader(Samples(2, load), num_workers=1))
        except RuntimeError as error:
            print("signal.alarm" in str(error))
    """
    assert run_script(source) == "True\n"


def test_a_generator_that_is_not_used_or_is_shared():
    class Rows(IterableDataset):
        def __iter__(self):
            return self.rows

    assert len(list(DataLoader(Samples(2, rows=(x for x in "ab")), num_workers=2))) == 2
    rows = Rows()
    rows.rows = shared(x for x in "ab")
    assert list(DataLoader(rows, None, num_workers=1)) == ["a", "b"]


def test_a_worker_may_ignore_ctrl_c():
    before = signal.getsignal(signal.SIGINT)
    loader = DataLoader(
        Samples(2), num_workers=2, worker_init_fn=lambda _: signal.signal(2, signal.SIG_IGN)
    )
    assert len(list(loader)) == 2 and signal.getsignal(signal.SIGINT) is before
