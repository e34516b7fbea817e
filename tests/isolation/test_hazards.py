import signal
import sqlite3
import warnings

import numpy as np
import pytest
from torch.utils.data import Subset

from tests.loaders import Samples, draw
from threadloader import DataLoader

DATABASE = None
DATASET = Samples(2)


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


def test_setting_an_attribute_on_the_original_dataset():
    def tag(worker):
        DATASET.worker = worker

    with pytest.warns(UserWarning, match="tag sets an attribute of the global DATASET"):
        run(DATASET, worker_init_fn=tag)


def test_a_connection_opened_early():
    dataset = Samples(4, lambda s, _: s.db.execute("select 1").fetchone(), db=sqlite3.connect(""))
    with pytest.warns(UserWarning, match="dataset.db"), pytest.raises(sqlite3.Error) as caught:
        run(dataset)
    notes = " ".join(caught.value.__notes__)
    assert "check_same_thread" in notes and "dataset.db" in notes


def test_state_in_a_global():
    def connect(worker):
        global DATABASE
        DATABASE = worker

    with pytest.warns(UserWarning, match="connect assigns to the outer variable DATABASE"):
        run(Samples(2), worker_init_fn=connect)


def test_signal_in_a_worker():
    with pytest.raises(ValueError, match="main thread") as caught:
        run(Samples(2), worker_init_fn=lambda _: signal.signal(signal.SIGINT, signal.SIG_IGN))
    assert "worker_init_fn" in caught.value.__notes__[0] and "Remove" in caught.value.__notes__[1]


def test_an_ordinary_dataset_gets_no_warning(tmp_path):
    with open(tmp_path / "log", "w") as log, warnings.catch_warnings():
        warnings.filterwarnings("error", module="threadloader")
        data = {"big": np.ones(9 << 20), "rows": [(1, "a")] * 99_999, "log": log}
        assert len(run(Samples(9, draw, **data))) == 9
