import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from threadloader.tools.bench import usage

MEGABYTE = 1_000_000

BUSY_CHILD = """
import time
held = b"x" * 50_000_000
while time.process_time() < 0.2:
    pass
print(flush=True)
input()
"""


def test_a_child_process_is_counted_until_it_ends():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BUSY_CHILD], **pipes) as process:
        process.stdout.readline()
        child = [psutil.Process(process.pid)]
        assert child[0] in usage.process_tree()
        assert usage.cpu_seconds(child) >= 0.15
        assert 50 * MEGABYTE < usage.memory_bytes(child) < 100 * MEGABYTE
        process.communicate(b"\n")
    assert (usage.cpu_seconds(child), usage.memory_bytes(child)) == (0, 0)


@pytest.mark.skipif("PSS" not in usage.MEMORY_MEASURE, reason="needs Linux")
def test_shared_memory_that_two_processes_hold_but_neither_maps_counts_once():
    with tempfile.TemporaryFile(dir="/dev/shm") as block:
        command = [sys.executable, "-c", "print(flush=True); input()"]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        options["pass_fds"] = [block.fileno()]
        with subprocess.Popen(command, **options) as a, subprocess.Popen(command, **options) as b:
            a.stdout.readline(), b.stdout.readline()
            holders = [psutil.Process(a.pid), psutil.Process(b.pid)]
            before = usage.memory_bytes(holders)
            os.posix_fallocate(block.fileno(), 0, 20 * MEGABYTE)
            added = usage.memory_bytes(holders) - before
            a.communicate(b"\n"), b.communicate(b"\n")
    assert added == pytest.approx(20 * MEGABYTE, rel=0.1)


def test_resident_size_stands_in_where_there_is_no_pss(monkeypatch):
    monkeypatch.setattr(usage, "_HAS_PSS", False)
    this = psutil.Process()
    assert usage.memory_bytes([this]) == pytest.approx(this.memory_info().rss, rel=0.05)
