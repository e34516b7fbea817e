"""Connections and cursors that were opened before the loader started."""

import sqlite3

import pytest

from tests.loaders import Samples
from threadloader import DataLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")
sqlite3.register_converter("twice", lambda text: 2 * int(text))


def connect(path, commit=True, **options):
    connection = sqlite3.connect(path, **options)
    connection.execute("create table rows (id, value twice)")
    connection.executemany("insert into rows values (?, ?)", [(n, n + 1) for n in range(20)])
    if commit:
        connection.commit()
    return connection


def assert_same_as_without_workers(load, **attributes):
    dataset = Samples(20, load, **attributes)
    expected = [dataset[index] for index in range(20)]
    loader = DataLoader(dataset, None, num_workers=3, collate_fn=lambda sample: sample)
    assert list(loader) == list(loader) == expected
    assert dataset[0] == expected[0]


@pytest.mark.parametrize("detect_types", range(4))
@pytest.mark.parametrize("name, commit", [("db", True), ("db", False), (None, True)])
def test_a_connection(name, commit, detect_types, tmp_path):
    database = connect(tmp_path / name if name else ":memory:", commit, detect_types=detect_types)
    database.row_factory = sqlite3.Row
    query = 'select value, id as "id [twice]" from rows where id = ?'
    assert_same_as_without_workers(
        lambda s, i: dict(s.db.execute(query, [i]).fetchone()), db=database
    )


def test_a_cursor_in_a_closure_on_an_attached_database(tmp_path):
    connect(tmp_path / "other").close()
    cursor = sqlite3.connect(tmp_path / "main").cursor()
    cursor.execute("attach ? as other", [str(tmp_path / "other")])

    def load(dataset, index):
        cursor.execute("select value from other.rows where id = ?", [index])
        return cursor.fetchall()

    assert_same_as_without_workers(load)


def test_the_rows_of_an_earlier_query_are_not_silently_lost():
    cursor = connect(":memory:").execute("select * from rows")
    with pytest.raises(RuntimeError, match="ran before the loader started"):
        list(DataLoader(Samples(2, lambda s, _: s.rows.fetchone(), rows=cursor), num_workers=1))


def test_torch_geometrics_on_disk_dataset(tmp_path):
    geometric = pytest.importorskip("torch_geometric.data")
    dataset = geometric.OnDiskDataset(str(tmp_path))
    dataset.extend([geometric.Data(y=number) for number in range(8)])
    loader = DataLoader(dataset, 2, num_workers=2, collate_fn=lambda rows: [r.y for r in rows])
    assert list(loader) == [[0, 1], [2, 3], [4, 5], [6, 7]]
