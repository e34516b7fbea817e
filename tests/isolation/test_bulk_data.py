"""Datasets made from many ingredients at several sizes, against torch's forked workers."""

import collections
import copy
import heapq
import pickle
import random
import tracemalloc
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import get_worker_info

from tests.loaders import Samples, assert_matches_fork
from threadloader import DataLoader, shared
from threadloader.isolation import arrays, copying, loans, states

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


@pytest.fixture
def small_limits(monkeypatch):
    """Small data then takes the ways of large data."""
    monkeypatch.setattr(states.Budget.__init__, "__defaults__", (1,))
    monkeypatch.setattr(states, "_MOST_POINTERS", 0)
    monkeypatch.setattr(states, "_LEAST_HUGE", 100)
    monkeypatch.setattr(states, "_MOST_EAGER_OBJECTS", 8)
    monkeypatch.setattr(arrays, "_LEAST_LENT_BYTES", 0)
    monkeypatch.setattr(loans, "MOST_SLICE_BYTES", 64)
    monkeypatch.setattr(copying, "_SWEEP_OBJECTS", 2)


class Record:
    def __init__(self, number, owner):
        self.box, self.owner = [number], owner


def add(values):
    values[0] += 1
    return int(values[0])


def paint(image):
    image.putpixel((0, 0), image.getpixel((0, 0)) + 1)
    return image.getpixel((0, 0))


# How to make an item from its number and an object that all items share, and how to edit one.
ITEMS = {
    "list": (lambda n, _: [n], add),
    "nested": (lambda n, _: {"a": ({"box": [n]},)}, lambda r: add(r["a"][0]["box"])),
    "object": (Record, lambda r: add(r.box) + add(r.owner)),
    "array": (lambda n, _: np.full(3, n), add),
    "tensor": (lambda n, _: types.SimpleNamespace(x=torch.full((2,), n)), lambda r: add(r.x)),
    "image": (lambda n, _: Image.new("L", (2, 2), n % 99), paint),
    "set": (lambda n, _: {n}, lambda r: r.add(max(r) + 1) or len(r)),
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda items: dict(enumerate(items)),
    "defaultdict": lambda items: collections.defaultdict(list, enumerate(items)),
    "ordered": lambda items: collections.OrderedDict(enumerate(items)),
    "deque": collections.deque,
    "objects": lambda items: np.fromiter(items, object),
}


class OnTheClass(Samples):
    pass


def placed(place, data, load):
    """A dataset that calls `load(data, index)`, and keeps `data` in this place."""
    global DATA
    DATA = OnTheClass.data = data
    return {
        "attribute": Samples(12, lambda s, index: load(s.data, index), data=data),
        "closure": Samples(12, lambda _, index: load(data, index)),
        "global": Samples(12, lambda _, index: load(DATA, index)),
        "class": OnTheClass(12, lambda s, index: load(s.data, index)),
    }[place]


@settings(max_examples=40)
@given(
    item=st.sampled_from(list(ITEMS)),
    container=st.sampled_from(list(CONTAINERS)),
    place=st.sampled_from(["attribute", "closure", "global", "class"]),
    count=st.sampled_from([3, 40, 300, 2049]),
    is_large=st.booleans(),
    workers=st.integers(1, 3),
    persistent=st.booleans(),
)
def test_edited_records(request, item, container, place, count, is_large, workers, persistent):
    (make_item, edit), patch = ITEMS[item], pytest.MonkeyPatch()
    if is_large:
        small_limits.__wrapped__(patch)

    def make():
        owner = [0]
        data = CONTAINERS[container](make_item(number, owner) for number in range(count))

        def load(data, index):
            for other in range(9):  # copies that are dropped again
                data[(index + other) % count]
            return edit(data[index % 3 * (count // 3)]), add(owner)

        return placed(place, data, load)

    try:
        assert_matches_fork(make, num_workers=workers, persistent_workers=persistent)
    finally:
        patch.undo()


def in_row(edit):
    return lambda data, index: edit(data[index % 3])


def through_a_kept_view(data, index):
    view = data[1]
    data[1, 0] += 1
    view[1] += 1


ARRAY_EDITS = {
    "row": in_row(add),
    "operator on a row": in_row(lambda row: row.__imul__(2)),
    "item": lambda data, index: data.__setitem__((index % 3, 1), index),
    "whole": lambda data, _: data.__iadd__(1),
    "reshaped": lambda data, index: add(data.reshape(-1, 2)[index]),
    "column": lambda data, _: add(data.T[1]),
    "loop": lambda data, _: [add(row) for row in data],
    "kept view": through_a_kept_view,
    "only read": lambda data, index: (data.sum(), data[[index % 3, 0]] + 1, (data * 2)[0]),
}
NUMPY_EDITS = {
    "out": lambda data, _: np.negative(data, out=data),
    "copyto": lambda data, index: np.copyto(data[index % 3], index),
    "fill": lambda data, index: data.fill(index),
    "shuffle": lambda data, index: np.random.default_rng(index).shuffle(data),
    "legacy shuffle": lambda data, _: np.random.shuffle(data),
    "at": lambda data, _: np.add.at(data, [0, 0], 1),
    "from_numpy": lambda data, index: torch.from_numpy(data)[index % 3].add_(1),
    "from_numpy of a row": in_row(lambda row: torch.from_numpy(row).add_(1)),
    "asarray": lambda data, _: add(np.asarray(data)[0]),
    "ascontiguousarray": lambda data, _: add(np.ascontiguousarray(data)[0]),
    "frombuffer": lambda data, _: add(np.frombuffer(data)),
    "legacy constructor": lambda data, index: torch.DoubleTensor(data)[index % 3].add_(1),
    "torch.asarray": lambda data, index: torch.asarray(data)[index % 3].add_(1),
    "torch.frombuffer": lambda data, _: torch.frombuffer(data, dtype=torch.float64).add_(1),
    "from_dlpack": lambda data, _: torch.from_dlpack(data).add_(1),
    "by keyword": lambda data, _: torch.as_tensor(data=data).add_(1),
}
TORCH_EDITS = {
    "method": lambda data, _: data.add_(1),
    "out": lambda data, _: torch.neg(data, out=data),
    "narrow": lambda data, _: data.narrow(0, 1, 1).mul_(2),
    "numpy": lambda data, _: add(data.numpy()[0]),
    "inplace by position": in_row(lambda row: torch.nn.functional.threshold(row, 9, 20, True)),
}


@pytest.mark.parametrize(
    "convert, edit",
    [(np.array, each) for each in (ARRAY_EDITS | NUMPY_EDITS).values()]
    + [(torch.tensor, each) for each in (ARRAY_EDITS | TORCH_EDITS).values()],
    ids=[*ARRAY_EDITS | NUMPY_EDITS, *(f"torch {name}" for name in ARRAY_EDITS | TORCH_EDITS)],
)
def test_edited_arrays_that_are_lent(convert, edit, small_limits):
    data = convert(np.arange(40.0).reshape(10, 4))

    def load(dataset, index):
        edit(dataset.data, index)
        return dataset.data[index % 3], np.array(dataset.data.tolist())

    assert_matches_fork(lambda: Samples(9, load, data=data), persistent_workers=True)
    assert data.reshape(-1).tolist() == list(range(40))


def test_a_record_of_a_lent_structured_array(small_limits):
    def load(dataset, index):
        dataset.data[index % 2]["count"] += 1
        return dataset.data[0]["count"]

    assert_matches_fork(lambda: Samples(9, load, data=np.zeros(99, [("count", "i8")])))


def test_compiled_code_reads_a_lent_array_with_the_workers_edits(small_limits):
    def load(dataset, index):
        dataset.data[0] += 1
        return bytes(memoryview(dataset.data)), np.array(dataset.data)

    assert_matches_fork(lambda: Samples(6, load, data=np.zeros(99)))


LIST_USES = [
    lambda rows: random.shuffle(rows),
    lambda rows: np.random.shuffle(rows),
    lambda rows: rows.sort(key=lambda row: -row[0]),
    lambda rows: rows.append([7]) or add(rows[-1]),
    lambda rows: rows.insert(0, rows.pop()) or rows.remove(rows[5]),
    lambda rows: [add(row) for row in rows[get_worker_info().id :: 2]],
    lambda rows: [add(row) for row in (rows + [[1]])[:2] + ([[2]] + rows)[:2]],
    lambda rows: [add(next(reversed(rows))), add(copy.copy(rows)[0]), add(list(rows)[1])],
    lambda rows: (rows.index(rows[9]), rows[3] in rows, rows == list(rows), rows.count([1])),
    lambda rows: (add(copy.deepcopy(rows)[0]), pickle.loads(pickle.dumps(rows))[:2]),
    lambda rows: (isinstance(rows, list), np.array(rows).sum(), random.sample(rows, 2)),
    lambda rows: add(heapq.heappop(rows)),
    lambda rows: [sum(map(add, rows)) for _ in range(5)],
    lambda rows: rows,
]
DICT_USES = [
    lambda rows: [sum(map(add, rows.values())) for _ in range(5)],
    lambda rows: [add(row) for row in rows.values()] + [add(row) for _, row in rows.items()],
    lambda rows: [add(rows.get(1)), add(rows.setdefault(-1, [0])), add(dict(rows)[2])],
    lambda rows: [add(rows.popitem()[1]), rows.pop(3, [0]), rows.update({4: [0]}) or add(rows[4])],
    lambda rows: [add({**rows}[1]), add(rows.copy()[2]), add((rows | {})[3]), 5 in rows],
    lambda rows: rows,
]


@pytest.mark.parametrize("count", [50, 600])  # a lazy container, and a huge one
@pytest.mark.parametrize(
    "kind, use", [("list", x) for x in LIST_USES] + [("dict", x) for x in DICT_USES]
)
def test_what_can_be_done_with_a_long_container(kind, use, count, small_limits, monkeypatch):
    rows = CONTAINERS[kind]([number] for number in range(count))
    monkeypatch.setattr(states, "_LEAST_HUGE", 500)
    dataset = Samples(3, lambda s, _: (use(s.rows), s.rows[0] + s.rows[1], len(s.rows)), rows=rows)
    assert_matches_fork(lambda: dataset, epochs=1, batch_size=1, collate_fn=list)
    assert [rows[number] for number in range(count)] == [[number] for number in range(count)]


def test_a_part_of_a_record_that_is_kept_or_held_twice(small_limits):
    def load(dataset, index):
        dataset.kept = kept = dataset.kept or dataset.rows[-1]["box"]
        for row in dataset.rows[-9:-1]:  # so that copies are dropped
            add(row["common"]) if index == 2 else row["box"]
        return index > 2 and add(kept), dataset.rows[-1]["box"][0], dataset.rows[-2]["common"][0]

    common = [0]
    rows = [{"box": [n]} for n in range(30_000)]
    rows[-9:-1] = ({"box": [0], "common": common} for _ in range(8))
    assert_matches_fork(lambda: Samples(12, load, rows=rows, kept=None), batch_size=None)


def test_unchanged_copies_do_not_pile_up():
    records = [{"box": [number] * 50} for number in range(20_000)]
    loader = DataLoader(Samples(20_000, lambda _, i: records[i]["box"][0]), 100, num_workers=2)
    batches = iter(loader)
    tracemalloc.start()
    try:
        assert sum(map(len, batches)) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 20_000 * 300  # a copy takes over 700
    finally:
        tracemalloc.stop()


def labels(make):
    return {
        "array": lambda: np.zeros((99, 9)),
        "tensor": lambda: torch.zeros(99, 9),
        "records": lambda: [[0] for _ in range(30_000)],
    }[make]()


def relabel(data):
    for row in data:
        row[0] += 1


@pytest.mark.parametrize("kind", ["array", "tensor", "records"])
def test_the_loop_edits_data_that_is_too_large_to_copy(kind, small_limits):
    def loader(**options):
        dataset = Samples(40, lambda s, index: int(s.data[index][0]), data=labels(kind))
        return DataLoader(dataset, 4, num_workers=2, **options), dataset.data

    def edited_in_mid_epoch(loader, data):
        batches = iter(loader)
        first = next(batches)
        relabel(data)
        return set(torch.cat([first, *batches]).tolist())

    with pytest.raises(RuntimeError, match=r"dataset.data was edited in place.*deep"):
        edited_in_mid_epoch(*loader())
    assert edited_in_mid_epoch(*loader(isolation="deep")) == {0}
    declared, data = loader()
    assert edited_in_mid_epoch(declared, shared(data)) == {0, 1}
    persistent, data = loader(persistent_workers=True)
    for epoch in range(3):  # they start afresh
        assert set(torch.cat(list(persistent)).tolist()) == {epoch}
        relabel(data)


@pytest.mark.parametrize(
    "make, edit, read",
    [
        (lambda: Image.new("L", (1, 1)), paint, lambda image: image.getpixel((0, 0))),
        (lambda: bytearray(1), add, lambda data: data[0]),
        (lambda: collections.deque([0]), add, lambda data: data[0]),
        (set, lambda seen: seen.add(len(seen)), len),
        (lambda: Record(0, None), lambda record: add(record.box), lambda record: record.box[0]),
    ],
)
def test_a_batch_shares_nothing_with_its_worker(make, edit, read):
    def load(dataset, index):
        edit(dataset.reused)
        return Record(0, Record(0, Record(0, [dataset.reused])))

    samples = list(DataLoader(Samples(4, load, reused=make()), None, num_workers=1))
    assert [read(each.owner.owner.owner[0]) for each in samples] == [1, 2, 3, 4]
