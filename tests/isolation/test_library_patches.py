"""Real libraries whose handles and settings belong to one process."""

import sqlite3
import sys
import time
import types
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from tests.loaders import Samples, assert_matches_fork, run_script
from threadloader import DataLoader, shared

COUNT = 48
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


def payload(index):
    return bytes([index]) * 5000


def plain_file(folder):
    (folder / "rows").write_bytes(b"".join(map(payload, range(COUNT))))

    def read(file, index):
        file.seek(index * 5000)
        time.sleep(0.0005)
        return file.read(5000)

    return lambda: open(folder / "rows", "rb"), read


def sqlite(folder):
    with sqlite3.connect(folder / "db") as database:
        database.execute("create table rows (id, data)")
        database.executemany(
            "insert into rows values (?, ?)", enumerate(map(payload, range(COUNT)))
        )
    query = "select data from rows where id = ?"
    return lambda: sqlite3.connect(folder / "db"), lambda db, i: db.execute(query, [i]).fetchone()[
        0
    ]


def zip_file(folder):
    with zipfile.ZipFile(folder / "zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for index in range(COUNT):
            archive.writestr(str(index), payload(index))
    return lambda: zipfile.ZipFile(folder / "zip"), lambda archive, i: archive.read(str(i))


def hdf5(folder):
    h5py = pytest.importorskip("h5py")
    with h5py.File(folder / "h5", "w") as file:
        file["rows"] = np.array([list(payload(index)) for index in range(COUNT)], np.uint8)
    return lambda: h5py.File(folder / "h5"), lambda file, index: file["rows"][index].tobytes()


def lightning_db(folder):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(folder)) as environment, environment.begin(write=True) as transaction:
        for index in range(COUNT):
            transaction.put(bytes([index]), payload(index))

    def read(environment, index):
        assert isinstance(environment, lmdb.Environment)
        with environment.begin() as transaction:
            return transaction.get(bytes([index]))

    return lambda: lmdb.open(str(folder), readonly=True, lock=False), read


def lazily(opener, read):
    def load(dataset, index):
        dataset.handle = dataset.handle or opener()
        return read(dataset.handle, index)

    return Samples(COUNT, load, handle=None)


@pytest.mark.parametrize("store", [plain_file, sqlite, zip_file, hdf5, lightning_db])
def test_handles_that_open_on_first_use(store, tmp_path):
    inner = lazily(*store(tmp_path))
    loader = DataLoader(ConcatDataset([Subset(inner, range(9)), inner]), None, num_workers=4)
    for _ in range(2):
        assert list(loader) == list(map(payload, [*range(9), *range(COUNT)]))
    assert inner.handle is None


@pytest.mark.parametrize("store", [plain_file, sqlite, zip_file, hdf5, lightning_db])
def test_handles_may_open_early(store, tmp_path):
    dataset = lazily(*store(tmp_path))
    dataset[0]
    assert list(DataLoader(dataset, None, num_workers=4)) == list(map(payload, range(COUNT)))


def test_a_worker_may_close_an_hdf5_file_that_was_open(tmp_path):
    opener, read = hdf5(tmp_path)

    def reopen(worker):
        dataset.handle.close()
        dataset.handle = opener()

    (dataset := lazily(opener, read))[0]
    loader = DataLoader(dataset, None, num_workers=2, worker_init_fn=reopen)
    assert list(loader) == [dataset[index] for index in range(COUNT)]


def test_closing_lmdb_in_one_worker_leaves_it_open_in_the_others(tmp_path):
    opener, read = lightning_db(tmp_path)

    def load(dataset, index):
        with opener() as environment:
            time.sleep(0.001)
            return read(environment, index)

    assert list(DataLoader(Samples(COUNT, load), None, num_workers=4)) == list(
        map(payload, range(COUNT))
    )
    opener().close()  # the workers have let go of it


def test_fast_tokenizers():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 1, "?": 0}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()

    def load(dataset, index):
        dataset.tokenizer.enable_truncation(index + 1)
        time.sleep(0.001)
        return len(dataset.tokenizer.encode("a " * 99).ids)

    lengths = DataLoader(Samples(COUNT, load, tokenizer=tokenizer), None, num_workers=4)
    assert list(lengths) == list(range(1, COUNT + 1)) and tokenizer.truncation is None


def test_scipy_and_scikit_learn_draw_from_the_workers_stream():
    stats, utils = pytest.importorskip("scipy.stats"), pytest.importorskip("sklearn.utils")

    def load(dataset, index):
        return stats.norm.rvs(), stats.beta(1, 2).rvs(), utils.shuffle(np.arange(9))

    assert_matches_fork(lambda: Samples(8, load))


def test_a_worker_cannot_switch_off_opencvs_threads_for_the_program():
    cv2 = pytest.importorskip("cv2")
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    list(DataLoader(Samples(4), num_workers=2, worker_init_fn=lambda _: cv2.setNumThreads(0)))
    assert cv2.getNumThreads() == 3
    cv2.setNumThreads(before)


def test_scipy_may_be_imported_on_a_worker():
    pytest.importorskip("scipy")
    source = """
        import numpy, torch
        from threadloader import DataLoader

        def draw(samples):
            from scipy import stats
            state = numpy.random.get_state()
            drawn = stats.norm.rvs()
            numpy.random.set_state(state)
            return drawn == numpy.random.randn()

        print(*DataLoader(range(1), num_workers=1, collate_fn=draw))
    """
    assert run_script(source) == "True\n"


@pytest.mark.parametrize("backend", ["cuda", "xpu"])
def test_a_worker_cannot_seed_an_accelerator(backend, monkeypatch):
    module, reached = getattr(torch, backend), shared([])
    monkeypatch.setattr(module.random, "_lazy_call", lambda *_, **__: reached.append(1))

    def seed_all(worker):
        module.manual_seed(1), module.manual_seed_all(1), module.seed(), module.seed_all()
        module.set_rng_state(torch.zeros(1)), module.set_rng_state_all([torch.zeros(1)])

    list(DataLoader(Samples(2), num_workers=2, worker_init_fn=seed_all))
    assert not reached
    seed_all(0)
    assert len(reached) == 6


def test_nor_one_that_a_vendor_has_plugged_in(monkeypatch):
    plugin, seeds = types.ModuleType("npu"), []
    plugin.is_available, plugin.manual_seed_all = lambda: True, lambda seed: seeds.append(seed)
    monkeypatch.setattr(torch, "npu", plugin, raising=False)
    list(
        DataLoader(Samples(2), num_workers=2, worker_init_fn=lambda n: torch.npu.manual_seed_all(n))
    )
    plugin.manual_seed_all(7)
    assert seeds == [7]


def test_lmdb_may_be_open_on_workers_and_outside_at_once(tmp_path):
    opener, read = lightning_db(tmp_path)
    loader = DataLoader(lazily(opener, read), None, num_workers=2, persistent_workers=True)
    assert list(loader) == list(DataLoader(lazily(opener, read), None))
    loader.close()
    with opener() as outside:
        assert list(loader)[1] == read(outside, 1)
        loader.close()


@pytest.mark.skipif(sys.platform == "win32", reason="Wine's Python has no Tcl")
def test_a_worker_may_collect_the_loops_tk_objects():
    pytest.importorskip("tkinter")
    source = """
        import gc, tkinter
        from tests.loaders import Samples
        from threadloader import DataLoader

        gc.disable()
        for _ in DataLoader(Samples(6, lambda *_: gc.collect()), num_workers=1, prefetch_factor=1):
            cycle = [root := tkinter.Tcl(), tkinter.IntVar(root)]
            cycle.append(cycle)
            del cycle, root
        print("done")
    """
    assert run_script(source) == "done\n"
