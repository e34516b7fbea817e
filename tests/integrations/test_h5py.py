"""Slices of HDF5 datasets on a worker against the same on the main thread."""

import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.images.rendering import needs_kernel
from tests.loaders import Samples, assert_matches_fork, needs_posix
from threadloader import DataLoader
from threadloader.images import hooks
from threadloader.integrations import h5py as ours

pytestmark = [needs_kernel, needs_posix]

h5py = pytest.importorskip("h5py")

VALUES = np.random.default_rng(0).integers(0, 99, (13, 150, 190))
GZIP = {"chunks": (2, 64, 80), "compression": "gzip"}
PLAIN = {
    "contiguous": {"dtype": "f8"},
    "gzip": {"dtype": "u1", **GZIP},
    "shuffled": {"dtype": "f4", "shuffle": True, **GZIP},
    "rows": {"dtype": "i2", **GZIP, "chunks": (1, 150, 190)},
}
OTHERS = {
    "big-endian": {"dtype": ">i4", **GZIP},
    "checksum": {"dtype": "i4", "fletcher32": True, **GZIP},
    "lzf": {"dtype": "i4", **GZIP, "compression": "lzf"},
    "scaled": {"dtype": "i4", "scaleoffset": 4, **GZIP},
    "enum": {"dtype": h5py.enum_dtype({"a": 1}, "i4"), **GZIP},
    "bool": {"dtype": bool, **GZIP},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("hdf5") / "values.h5"
    with h5py.File(path, "w") as file:
        for name, options in (PLAIN | OTHERS).items():
            file.create_dataset(name, VALUES.shape, **options)[:] = VALUES.astype(options["dtype"])
        file.create_dataset("holes", VALUES.shape, "i4", fillvalue=7, **GZIP)[:5] = VALUES[:5]
        file.create_dataset("unwritten", VALUES.shape, "f8", fillvalue=7)
        raw = file.create_dataset("raw chunk", data=VALUES, **GZIP)
        raw.id.write_direct_chunk((0, 0, 0), bytes(2 * 64 * 80 * 8), filter_mask=1)
    return path


def outcome(dataset, key):
    try:
        result = dataset[key]
    except Exception as error:
        return type(error), str(error)
    layout = result.dtype, result.dtype.metadata, result.shape, result.flags.c_contiguous
    return type(result), layout, result.flags.writeable, result.tobytes()


def is_ours(dataset, key):
    """Once it is sure that the result, or the error, is h5py's own."""
    expected = outcome(dataset, key)
    with hooks.deferred_images():
        assert outcome(dataset, key) == expected
    return ours._read(dataset, key) is not None


bounds = st.none() | st.integers(-200, 200)
parts = st.one_of(
    st.integers(-14, 14),
    st.integers(0, 12).map(np.int64),
    st.builds(slice, bounds, bounds, st.sampled_from([None, None, None, 1, 2, -1])),
    st.sampled_from([slice(None), slice(None), ..., True, None, [1, 3], 0.5]),
)


@settings(max_examples=120)
@given(
    st.sampled_from([*PLAIN, *PLAIN, "holes", "unwritten", "raw chunk"]),
    st.lists(parts | st.lists(parts, max_size=4).map(tuple), min_size=1, max_size=12),
)
def test_any_key(path, name, keys):
    with h5py.File(path) as file:
        dataset = file[name]
        for key in keys:
            is_ours(dataset, key)


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_only_plain_numbers_are_ours(path, name):
    with h5py.File(path) as file:
        dataset = file[name]
        assert {is_ours(dataset, index) for index in range(13)} == {name in PLAIN}


@pytest.mark.parametrize("options", [{"mode": "r+"}, {"driver": "core"}, {"swmr": True}], ids=str)
def test_only_a_plain_file_that_nobody_writes_is_ours(path, options):
    with h5py.File(path, **options) as file:
        assert not is_ours(file["gzip"], 3)


def test_a_user_block_a_damaged_chunk_and_a_closed_file(tmp_path):
    for block in (512, 0):
        with h5py.File(tmp_path / "file", "w", userblock_size=block) as file:
            place = file.create_dataset("rows", data=VALUES, **PLAIN["rows"]).id.get_chunk_info(1)
        with open(tmp_path / "file", "r+b") as raw:
            raw.seek(place.byte_offset + 2000)
            raw.write(b"damage")
        with h5py.File(tmp_path / "file") as file:
            rows = file["rows"]
            assert [is_ours(rows, index) for index in (0, 1, 2)] == [not block, False, not block]
        assert not is_ours(rows, 0)


def test_a_chunk_is_inflated_once_for_all_its_rows(path):
    inflate = mock.patch.object(ours.deflate, "zlib_decompress", wraps=ours.deflate.zlib_decompress)
    with h5py.File(path) as file, inflate as spy, hooks.deferred_images():
        dataset = file["rows"]
        assert np.array_equal([dataset[4, row] for row in range(150)], VALUES[4])
    assert spy.call_count == 1


def test_workers_read_at_the_same_time(path):
    barrier, inflate = threading.Barrier(2), ours.deflate.zlib_decompress
    with h5py.File(path) as file:
        dataset = Samples(12, lambda self, index: self.rows[index], rows=file["rows"])
        assert_matches_fork(lambda: dataset)
        waiting = lambda *arguments: (barrier.wait(20), inflate(*arguments))[1]  # noqa: E731
        with mock.patch.object(ours.deflate, "zlib_decompress", waiting):
            assert len(list(DataLoader(dataset, num_workers=2))) == 12 and not barrier.broken
