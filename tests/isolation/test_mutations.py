import threading
import warnings
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.loaders import Samples
from threadloader import DataLoader


def run(dataset):
    return list(DataLoader(dataset, num_workers=2))


def test_a_file_that_a_worker_puts_into_a_shared_container():
    files, lock = {}, threading.Lock()

    def load(dataset, index):
        with lock:
            files.setdefault("log", open(__file__)).close  # noqa: B018, SIM115
        return index

    with pytest.warns(UserWarning, match="an open file into the variable files"):
        next(iter(DataLoader(Samples(1, load), num_workers=2)))
    files["log"].close()


def edit_row(dataset, index):
    row = dataset.data[index]
    row += 1
    return index


def edit_record(dataset, index):
    dataset.data[index]["seen"] = True
    return index


def deep(edit):
    return lambda dataset, index: (edit(dataset.data[index]), index)[1]


@pytest.mark.parametrize(
    "data, edit",
    [
        (lambda: np.zeros((8, 3 << 20), np.uint8), edit_row),
        (lambda: torch.zeros(8, 1 << 20), edit_row),
        (lambda: [{} for _ in range(70_000)], edit_record),
        (lambda: [{"a": {"box": [8.0]}} for _ in range(3000)], deep(lambda r: r["a"]["box"].pop())),
        (lambda: [SimpleNamespace(x=0.5) for _ in range(3000)], deep(lambda r: setattr(r, "x", 2))),
        (lambda: [{"x": torch.ones(2)} for _ in range(3000)], deep(lambda r: r["x"].neg_())),
        (lambda: np.fromiter(([] for _ in range(3000)), object), deep(lambda r: r.append(1))),
        (lambda: torch.nn.Parameter(torch.ones(8)), deep(lambda r: r.detach().zero_())),
    ],
)
def test_editing_big_data_in_place(data, edit):
    with pytest.warns(UserWarning, match=r"dataset.data changed.*\.copy\(\)"):
        run(Samples(8, edit, data=data()))


def halve(record):
    record["box"][0] /= 2


class Box:
    def __init__(self):
        self.width = 2.0

    def shrink(self):
        self.width = self.width / 2
        return self.width


@pytest.mark.parametrize(
    "data, edit",
    [
        (lambda: [Box() for _ in range(3000)], lambda box: box.shrink()),
        (lambda: [{"box": [2.0]} for _ in range(70_000)], halve),
        (lambda: {n: {"box": np.ones(2)} for n in range(3000)}, halve),
        (lambda: [SimpleNamespace(tags=[1, 2]) for _ in range(3000)], lambda r: r.tags.reverse()),
        (lambda: np.zeros((3000, 7000), np.uint8), lambda row: row[5:6].fill(1)),
        (lambda: [np.ones(9000) for _ in range(1500)], lambda row: np.negative(row, out=row)),
    ],
)
def test_editing_one_record_among_thousands(data, edit):
    dataset = Samples(8, lambda s, i: (i == 7 and edit(s.data[1237]), i)[1], data=data())
    with pytest.warns(UserWarning, match=r"dataset.data.* changed"):
        run(dataset)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_edit_in_an_epoch_that_is_cut_short(persistent):
    records = [{"box": [2.0]} for _ in range(3000)]
    dataset = Samples(99, lambda s, i: (i == 18 and halve(s.data[1237]), i)[1], data=records)
    loader = DataLoader(dataset, num_workers=1, prefetch_factor=1, persistent_workers=persistent)
    with pytest.warns(UserWarning, match="dataset.data changed"):
        assert len(list(islice(loader, 20))) == 20
        next(iter(loader))


def test_code_that_edits_nothing_pays_for_no_full_check(monkeypatch):
    def load(dataset, index):
        sample = {}
        sample["box"] = dataset.data[index]["box"]
        return sample

    monkeypatch.setattr("threadloader.isolation.mutations.full_checksum", None)
    assert len(run(Samples(8, load, data=[{"box": [2.0]} for _ in range(3000)]))) == 8


def test_editing_a_list_in_a_dataframe():
    frame = pytest.importorskip("pandas").DataFrame({"a": [[] for _ in range(8)]})
    with pytest.warns(UserWarning, match="dataset.frame changed"):
        run(Samples(8, lambda s, index: s.frame.a[index].append(1) or index, frame=frame))


def test_data_that_is_only_read_raises_no_alarm():
    pandas, nan = pytest.importorskip("pandas"), float("nan")
    columns = {"a": [nan, 1], "b": ["x", None], "c": pandas.to_datetime([1, 2]), "d": [[], {}]}
    data = {
        "frame": pandas.DataFrame(columns | {"e": pandas.Categorical([1, 2])}),
        "records": [{"a": nan, "b": np.float32(nan), "c": np.zeros(0), "d": np.array(1)}] * 3000,
        "tensors": [torch.ones(2).bfloat16(), torch.eye(2).to_sparse()] * 2000,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="threadloader")
        assert len(run(Samples(9, lambda s, i: [i].pop(), **data))) == 9
