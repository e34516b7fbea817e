import copy
import gc
import inspect
import multiprocessing
import pickle
import sysconfig
import threading
import traceback

import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

import threadloader
from tests.loaders import Samples, Shards, eventually, needs_posix, run_script, worker_threads
from threadloader import DataLoader, shared


@pytest.fixture(autouse=True)
def no_earlier_threads():
    gc.collect()
    assert eventually(lambda: not worker_threads())


def fails_at_five(dataset, index):
    if index == 5:
        raise KeyError("no five")
    return index


def test_public_names():
    assert set(threadloader.__all__) == {
        *("DataLoader", "convert", "datasets", "fuse", "install", "shared", "transforms", "verify")
    }


def test_takes_torchs_arguments_in_torchs_places():
    def described(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    theirs = described(torch.utils.data.DataLoader)
    assert described(DataLoader)[: len(theirs)] == theirs
    assert isinstance(DataLoader[int](range(3)), torch.utils.data.DataLoader)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": None, "drop_last": True},
        {"num_workers": 1, "multiprocessing_context": "nonsense"},
    ],
)
def test_refuses_what_torch_refuses(options):
    with pytest.raises(Exception) as theirs:
        iter(torch.utils.data.DataLoader(range(4), **options))
    with pytest.raises(theirs.type):
        iter(DataLoader(range(4), **options))


@pytest.mark.parametrize(
    "name, value",
    [
        ("num_workers", "many"),
        ("memory_format", "channels_last"),
        ("native", "yes"),
        ("seed", 1.5),
        ("on_error", "ignore"),
        ("isolation", None),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        DataLoader(range(4), **{name: value})


def test_refuses_a_prefetch_factor_of_zero():
    with pytest.raises(AssertionError, match="prefetch_factor"):
        iter(DataLoader(range(4), num_workers=1, prefetch_factor=0))


def test_warns_as_torch_does_of_a_stream_longer_than_its_length():
    class Long(IterableDataset):
        def __len__(self):
            return 2

        def __iter__(self):
            return iter(range(2))

    loader = DataLoader(Long(), None, num_workers=2)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="but [34] samples have been fetched"):
        assert sum(1 for _ in loader) == 4


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_running_loader_can_be_copied(clone):
    dataset = TensorDataset(torch.arange(8))
    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=True, on_error="skip")
    batches = iter(loader)
    next(batches)
    twin = clone(loader)
    assert twin.on_error == "skip" and [b.tolist() for (b,) in twin] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    twin.close()
    assert next(batches)[0].tolist() == [4, 5, 6, 7]


def test_without_workers_no_thread_starts_and_nothing_is_read_ahead():
    seen = []
    batches = iter(DataLoader(Samples(4, lambda *_: seen.append(threading.current_thread()) or 0)))
    assert not seen
    next(batches)
    assert seen == [threading.current_thread()] and not worker_threads()


def test_the_window_is_bounded():
    seen = shared([])
    dataset = Samples(100, lambda _, index: seen.append(index) or index)
    batches = iter(DataLoader(dataset, num_workers=2, prefetch_factor=3))
    next(batches)
    assert eventually(lambda: len(seen) == 7) and not eventually(lambda: len(seen) > 7, 0.1)
    assert len(worker_threads()) == 2 and not multiprocessing.active_children()


def test_out_of_order_delivery_passes_a_slow_batch():
    release = shared(threading.Event())
    dataset = Samples(10, lambda _, index: index if index or release.wait(20) else None)
    batches = iter(DataLoader(dataset, None, num_workers=2, in_order=False))
    assert [next(batches) for _ in range(8)] == [1, 3, 4, 5, 6, 7, 8, 9]
    release.set()
    assert list(batches) == [0, 2]


def test_threads_end_on_exhaustion():
    batches = iter(DataLoader(Samples(9), num_workers=3))
    assert len(list(batches)) == 9 and not worker_threads()
    assert list(batches) == []


def test_threads_end_on_break():
    loader = DataLoader(Samples(99), num_workers=3)
    for _ in loader:
        break
    assert not worker_threads()


def test_threads_end_on_an_error_while_its_traceback_lives():
    with pytest.raises(KeyError) as caught:
        for _ in DataLoader(Samples(99, fails_at_five), num_workers=3):
            pass
    assert not worker_threads()
    assert "fails_at_five" in "".join(traceback.format_tb(caught.tb))
    assert "index 5" in caught.value.__notes__[0]


def test_an_epoch_can_go_on_after_an_error_and_after_its_threads_have_ended():
    batches = iter(DataLoader(Samples(20, fails_at_five), None, num_workers=2))
    assert [next(batches) for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(KeyError):
        next(batches)
    assert eventually(lambda: not worker_threads())
    assert list(batches) == list(range(6, 20))


@pytest.mark.parametrize("persistent", [False, True])
def test_threads_end_on_close_and_start_again(persistent):
    loader = DataLoader(Samples(20), None, num_workers=2, persistent_workers=persistent)
    batches = iter(loader)
    next(batches)
    loader.close()
    assert not worker_threads()
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    assert list(loader) == list(range(20))


def test_persistent_threads_last_until_the_loader_is_collected():
    loader = DataLoader(Samples(4), num_workers=2, persistent_workers=True)
    list(loader)
    threads = worker_threads()
    list(loader)
    assert len(threads) == 2 and worker_threads() == threads
    del loader
    assert not worker_threads()


def test_two_iterators_of_one_loader_are_independent():
    loader = DataLoader(Samples(6), None, num_workers=2)
    assert list(zip(loader, loader, strict=True)) == [(index, index) for index in range(6)]


@pytest.mark.parametrize("kind", [ValueError, MemoryError, SystemExit])
@pytest.mark.parametrize("place", ["sampler", "worker_init_fn", "collate_fn", "dataset"])
def test_a_failure_reaches_the_caller(place, kind):
    def fail(*_):
        raise kind("planted")

    options = {place: map(fail, [0]) if place == "sampler" else fail}
    dataset = Samples(8, options.pop("dataset")) if place == "dataset" else Samples(8)
    with pytest.raises(kind, match="planted"):
        list(DataLoader(dataset, num_workers=2, **options))


def test_a_failing_init_of_a_worker_without_batches_is_not_lost():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Samples(1), num_workers=2, worker_init_fn=lambda worker: 1 / (1 - worker)))


def test_the_batches_before_a_samplers_error_arrive():
    seen = []
    with pytest.raises(KeyError):
        sampler = (fails_at_five(None, index) for index in range(9))
        seen.extend(DataLoader(Samples(9), None, sampler=sampler, num_workers=2))
    assert seen == [0, 1, 2, 3, 4]


def test_channels_last():
    dataset = Samples(4, lambda _, index: {"image": torch.rand(3, 4, 5), "label": index})
    for batch in DataLoader(dataset, 2, num_workers=1, memory_format=torch.channels_last):
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)


def test_a_stream_without_isolation_is_not_repeated():
    batches = DataLoader(Shards([5]), None, num_workers=3, isolation="none")
    assert sorted(batch[0] for batch in batches) == [0, 1, 2, 3, 4]


@needs_posix
def test_a_persistent_loader_works_in_a_forked_child():
    loader = DataLoader(Samples(6), None, num_workers=2, persistent_workers=True)
    assert list(loader) == list(range(6))
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(list(loader)), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0 and results.get() == list(range(6))


@needs_posix
def test_needs_neither_shared_memory_nor_descriptors_nor_pickling():
    output = run_script("""
        import multiprocessing, resource, torch
        from torch.utils.data import default_collate
        from threadloader import DataLoader, shared
        multiprocessing.set_start_method("spawn")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

        def local():
            class Rows:
                def __len__(self): return 400
                def __getitem__(self, i): return torch.full((9000,), i), memoryview(b"x")
            return Rows()

        collate = lambda samples: (default_collate([s[0] for s in samples]), samples)
        kept = list(DataLoader(local(), 2, num_workers=4, collate_fn=collate))
        print(torch.cat([batch[0] for batch in kept])[:, -1].tolist() == list(range(400)))
    """)
    assert output.strip() == "True"


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_the_gil_stays_off(monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    source = """
        import sys, torch, threadloader
        list(threadloader.DataLoader(range(4), num_workers=2, collate_fn=lambda _: torch.rand(1)))
        print(sys._is_gil_enabled(), threadloader.images.kernel.MISSING)
    """
    assert run_script(source) == "False None\n"


def test_reports_show_their_lines_as_a_cells_value():
    list(loader := DataLoader(range(4)))
    for report in (loader.explain(), loader.stats()):
        assert repr(report) == str(report) and "\n" in repr(report)
