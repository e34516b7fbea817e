import os
import time

import pytest

_kernel = pytest.importorskip("threadloader.images._kernel")


def test_stat_files_answers_for_regular_files_alone(tmp_path):
    path = tmp_path / "bild-ä"
    path.write_bytes(b"12345")
    os.utime(path, ns=(0, 1_234_567_800))
    found, *others = _kernel.stat_files((str(path), str(tmp_path), f"{path}x", "a\0b", 3))
    assert (found[0], found[2]) == (5, 1_234_567_800)
    assert found[1] == pytest.approx(time.time_ns(), abs=60e9)
    assert others == [None] * 4
    assert _kernel.stat_files(()) == []


@pytest.mark.parametrize("size", [0, 5, 300_000])
def test_a_file_is_read_only_if_it_has_the_expected_size(tmp_path, size):
    path, data = tmp_path / "file", os.urandom(size)
    path.write_bytes(data)
    read, seconds = _kernel.read_whole_file(str(path), size)
    assert read == data and 0 <= seconds < 60
    assert _kernel.read_whole_file(str(path), size + 1)[0] is None
    assert _kernel.read_whole_file(str(path), abs(size - 1))[0] is None
    assert _kernel.read_whole_file(f"{path}x", size)[0] is None
