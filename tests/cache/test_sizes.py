import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from threadloader import DataLoader
from threadloader.cache.sizes import check_size, format_size, memory_limit


@pytest.mark.parametrize(
    ("size", "count"),
    [
        *(("1GB", 10**9), ("1GiB", 2**30), ("0.5 gb", 5 * 10**8), ("300M", 3 * 10**8)),
        *(("1.1kB", 1100), ("12", 12), (" 7 B ", 7), (2e6, 2 * 10**6), (np.int64(9), 9)),
        *((None, None), (False, None), (0, None), ("0GB", None)),
    ],
)
def test_sizes(size, count):
    assert DataLoader(range(3), cache=size).cache == count


@pytest.mark.parametrize(
    "size",
    ["", "GB", "lots", "-1GB", "8 GB RAM", "8XB", "1,5GB", "1.5", -1, 0.5, math.inf, math.nan],
)
def test_a_bad_size_is_named(size):
    with pytest.raises(ValueError, match=f'such as "8GB".*got {size!r}'):
        DataLoader(range(3), cache=size)


@pytest.mark.parametrize("size", [True, b"8GB", [8]])
def test_a_bad_type_is_named(size):
    with pytest.raises(TypeError, match="cache must be"):
        DataLoader(range(3), cache=size)


@pytest.mark.parametrize("size", ["900TB", 10**400])
def test_more_than_the_memory_is_refused(size):
    with pytest.raises(ValueError, match="is more than the .*B of memory .* each rank"):
        DataLoader(range(3), cache=size)


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/pod/job", "sys/fs/cgroup/pod/job/memory.max": "max"}
        | {"sys/fs/cgroup/pod/memory.max": "5000\n"},
        {"proc/self/cgroup": "5:memory:/x", "sys/fs/cgroup/memory/x/memory.limit_in_bytes": "5000"},
    ],
)
def test_a_control_group_limits_the_memory(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == (5000, "this container or job may use")


def test_ulimit_limits_the_memory(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("resource"), "getrlimit", lambda _: (10**6, -1))
    with pytest.raises(ValueError, match="more than the 1MB of memory that ulimit allows"):
        check_size("2MB")


@given(st.integers(1, 10**9))
def test_a_printed_size_is_read_as_at_least_as_much(count):
    assert count <= check_size(format_size(count)) <= 1.1 * count
