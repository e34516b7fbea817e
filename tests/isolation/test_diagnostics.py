import logging
import mmap
import multiprocessing
import os
import queue
import signal
import sqlite3
import warnings

import cv2
import numpy as np
import pytest
import torch
from PIL import ImageFile
from torch.utils.data import Subset

from tests.loaders import Samples, draw
from threadloader import DataLoader


def run(dataset, **options):
    return list(DataLoader(dataset, num_workers=2, **options))


def test_a_file_opened_early():
    with open(__file__, "rb") as file:
        dataset = Subset(Samples(4, files={"a": file}), [0, 1])
        with pytest.warns(UserWarning, match=r"dataset.dataset.files\['a'\] is an open file.*None"):
            run(dataset)
        with pytest.warns(UserWarning, match="variable file"):
            run(Samples(4, lambda *_: file.tell()))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_generator_made_early(workers):
    with pytest.warns(UserWarning, match="dataset.lines is a generator"):
        list(DataLoader(Samples(2, lines=(line for line in "ab")), num_workers=workers))


def test_a_connection_that_cannot_be_opened_again():
    database = sqlite3.connect("")
    database.create_function("one", 0, lambda: 1)
    dataset = Samples(4, lambda s, _: s.db.execute("select one()").fetchone(), db=database)
    with pytest.warns(UserWarning, match="dataset.db"), pytest.raises(sqlite3.Error) as caught:
        run(dataset)
    notes = " ".join(caught.value.__notes__)
    assert "check_same_thread" in notes and "dataset.db" in notes


def test_an_mmap_only_if_its_position_is_used(recwarn):
    with mmap.mmap(-1, 8) as mapped:
        run(Samples(4, lambda s, index: s.mapped[index], mapped=mapped))
        assert not [each for each in recwarn if "mmap" in str(each.message)]
        with pytest.warns(UserWarning, match="dataset.mapped is an mmap"):
            run(Samples(4, lambda s, index: s.mapped.seek(index) or 0, mapped=mapped))


def test_a_counter_that_workers_also_read():
    calls = 0

    def load(dataset, index):
        nonlocal calls
        calls += 1
        return calls

    with pytest.warns(UserWarning, match="variable calls in .*load.*attribute of the dataset"):
        run(Samples(4, load))
    assert calls == 4


def test_a_queue_that_workers_both_fill_and_empty():
    dataset = Samples(4, lambda s, index: s.ready.put(index) or s.ready.get(), ready=queue.Queue())
    with pytest.warns(UserWarning, match="dataset.ready. They all share that queue"):
        run(dataset)


def set_device(worker):
    os.environ["THREADLOADER_TEST"] = str(worker)


def tolerant(dataset, index):
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    return index


@pytest.mark.parametrize(
    "load, named",
    [
        (tolerant, "ImageFile.LOAD_TRUNCATED_IMAGES"),
        (lambda *_: logging.disable(0) or 0, "logging.disable"),
        (lambda *_: os.dup2(1, 1), "dup2"),
        (lambda *_: os.chdir(".") or 0, "chdir"),
        (lambda *_: torch.set_default_dtype(torch.float32) or 0, "set_default_dtype"),
        (lambda *_: torch.default_generator.manual_seed(1) and 0, "torch.manual_seed"),
        (lambda *_: np.random.seed(os.getpid()) or 0, "getpid"),
        (lambda *_: len(multiprocessing.current_process()._identity), "current_process"),
        (lambda *_: cv2.randu(np.zeros(1), 0, 1), "setRNGSeed"),
        (lambda *_: set_device(0) or os.environ.get("THREADLOADER_TEST"), "THREADLOADER_TEST"),
    ],
)
def test_code_that_takes_a_worker_for_a_process(load, named, monkeypatch):
    monkeypatch.setenv("THREADLOADER_TEST", "")
    with pytest.warns(UserWarning, match=named):
        iter(DataLoader(Samples(4, load), num_workers=2))


def test_harmless_uses_of_the_process_get_no_warning(monkeypatch):
    class Reopens(Samples):
        pid = None

        def __getitem__(self, index):
            if self.pid != os.getpid():
                self.pid = os.getpid()
                open(__file__).close()
            return os.getpid()

        def __len__(self):
            logging.debug("%d opens %s", os.getpid(), open)
            return 2

        def download(self):
            os.chdir(".")

    monkeypatch.setenv("THREADLOADER_TEST", "")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert run(Reopens(2), worker_init_fn=set_device) == [os.getpid()] * 2


def test_signal_in_a_worker():
    with pytest.raises(ValueError, match="main thread") as caught:
        run(Samples(2), worker_init_fn=lambda _: signal.signal(signal.SIGINT, signal.SIG_IGN))
    assert "worker_init_fn" in caught.value.__notes__[0] and "Remove" in caught.value.__notes__[1]


def test_an_ordinary_dataset_gets_no_warning(tmp_path):
    with open(tmp_path / "log", "w") as log, warnings.catch_warnings():
        warnings.filterwarnings("error", module="threadloader")
        data = {"big": np.ones(9 << 20), "rows": [(1, "a")] * 99_999, "log": log}
        assert len(run(Samples(9, draw, **data))) == 9
