import signal
import sqlite3
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from tests.loaders import Samples, draw
from threadloader import DataLoader

DATABASE = None


def run(dataset, **options):
    return list(DataLoader(dataset, num_workers=2, **options))


def test_a_file_opened_early():
    with open(__file__, "rb") as file:
        dataset = Subset(Samples(4, files={"a": file}), [0, 1])
        with pytest.warns(UserWarning, match=r"dataset.dataset.files\['a'\] is an open file.*None"):
            run(dataset)
        with pytest.warns(UserWarning, match="variable file"):
            run(Samples(4, lambda *_: file.tell()))


def test_a_generator_made_early():
    with pytest.warns(UserWarning, match="dataset.lines is a generator"):
        run(Samples(2, lines=(line for line in "ab")))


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


def test_a_file_opened_on_the_class():
    class Lazy(Samples):
        file = None

        def __getitem__(self, index):
            Lazy.file = Lazy.file or open(__file__)  # noqa: SIM115
            return index

    with pytest.warns(UserWarning, match="Lazy.file was opened on the class"):
        run(Lazy(4))
    Lazy.file.close()


def edit_row(dataset, index):
    row = dataset.data[index]
    row += 1
    return index


def edit_record(dataset, index):
    dataset.data[index]["seen"] = True
    return index


@pytest.mark.parametrize(
    "data, edit",
    [
        (lambda: np.zeros((8, 3 << 20), np.uint8), edit_row),
        (lambda: torch.zeros(8, 1 << 20), edit_row),
        (lambda: [{} for _ in range(70_000)], edit_record),
    ],
)
def test_editing_big_data_in_place(data, edit):
    with pytest.warns(UserWarning, match=r"dataset.data changed.*\.copy\(\)"):
        run(Samples(8, edit, data=data()))


def test_signal_in_a_worker():
    with pytest.raises(ValueError, match="main thread") as caught:
        run(Samples(2), worker_init_fn=lambda _: signal.signal(signal.SIGINT, signal.SIG_IGN))
    assert "worker_init_fn" in caught.value.__notes__[0] and "Remove" in caught.value.__notes__[1]


def test_an_ordinary_dataset_gets_no_warning(tmp_path):
    with open(tmp_path / "log", "w") as log, warnings.catch_warnings():
        warnings.filterwarnings("error", module="threadloader")
        data = {"big": np.ones(9 << 20), "rows": [(1, "a")] * 99_999, "log": log}
        assert len(run(Samples(9, draw, **data))) == 9
