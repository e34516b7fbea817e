import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from tests.datasets.files import idx_bytes
from tests.fuzzing import mutate, rounds
from threadloader.datasets.idx import read_idx

VALUES = np.arange(60, dtype=np.uint8).reshape(3, 4, 5)
packings = pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzipped"])


@pytest.fixture
def read(tmp_path):
    def write_and_read(data):
        (tmp_path / "digits").write_bytes(data)
        return read_idx(tmp_path / "digits", dimensions=3)

    return write_and_read


@packings
def test_reads_by_content_into_a_writable_array(read, pack):
    values = read(pack(idx_bytes(VALUES)))
    assert np.array_equal(values, VALUES) and values.flags.writeable
    assert read(pack(idx_bytes(VALUES[:0]))).shape == (0, 4, 5)


@packings
def test_refuses_a_file_that_is_cut_or_too_long_or_of_another_kind(read, pack):
    whole = idx_bytes(VALUES)
    cut = [pack(whole)[:length] for length in range(len(pack(whole)))]
    others = [whole + b"\0", idx_bytes(VALUES.ravel()), b"\0\0\x0d" + whole[3:], b"<html>" * 9]
    for data in [*cut, *map(pack, others)]:
        with pytest.raises(ValueError, match="digits as an IDX file"):
            read(data)


@packings
@pytest.mark.parametrize("shape", [(2**32 - 1,) * 3, (10**5, 28, 28), (0, 2**32 - 1, 2**32 - 1)])
def test_a_header_alone_takes_no_memory(read, pack, shape):
    data = pack(
        b"\0\0\x08\x03" + struct.pack(">3I", *shape) + np.random.default_rng(0).bytes(10**5)
    )
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="shape"):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_fuzzed_files_are_refused_or_hold_what_their_header_says(read):
    accepted = 0
    for rng in rounds(500):
        plain = mutate(idx_bytes(VALUES), rng)
        packed = gzip.compress(plain, mtime=0)
        try:
            values = read([plain, packed, mutate(packed, rng)][rng.integers(3)])
        except ValueError as error:
            assert "digits" in str(error)
        else:
            assert idx_bytes(values) == plain
            accepted += 1
    assert accepted
