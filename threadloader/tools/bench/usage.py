"""CPU time and memory of this process together with all its descendants."""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

_HAS_PSS = sys.platform == "linux" and Path("/proc/self/smaps_rollup").exists()  # Wine shows it too
MEMORY_MEASURE = "PSS without mapped files" if _HAS_PSS else "RSS, which counts shared pages twice"

# A process can end, or close a descriptor, between being listed and being read.
_GONE = (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess)


def process_tree() -> list[psutil.Process]:
    this = psutil.Process()
    return [this, *this.children(recursive=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(*_GONE):
            times = process.cpu_times()
            total += times.user + times.system
    return total


def memory_bytes(processes: Iterable[psutil.Process]) -> int:
    """What the processes occupy together, by MEMORY_MEASURE."""
    return _proportional_bytes(processes) if _HAS_PSS else _resident_bytes(processes)


def _proportional_bytes(processes: Iterable[psutil.Process]) -> int:
    # Library code is left out: its share changes with every unrelated process that loads torch.
    private = mapped_shared = 0
    open_shared: dict[int, int] = {}
    for process in processes:
        with contextlib.suppress(*_GONE):
            sizes = _memory_rollup(process.pid)
            private += sizes.get("Pss_Anon", sizes.get("Pss", 0))  # Old kernels don't split it.
            mapped_shared += sizes.get("Pss_Shmem", 0)
            open_shared |= _open_shared_memory(process.pid)
    # A batch that waits in torch's queue is open but mapped by nobody, so PSS misses it.
    # One that is mapped is open too, so the two sums overlap and must not be added.
    return private + max(mapped_shared, sum(open_shared.values()))


def _memory_rollup(pid: int) -> dict[str, int]:
    rows = [line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[-1] == "kB"}


def _open_shared_memory(pid: int) -> dict[int, int]:
    """Bytes in use, by inode."""
    sizes = {}
    # The descriptors of a process that is exiting belong to root.
    with contextlib.suppress(PermissionError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(*_GONE):
                if os.readlink(descriptor).startswith("/dev/shm/"):
                    status = descriptor.stat()
                    sizes[status.st_ino] = status.st_blocks * 512
    return sizes


def _resident_bytes(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(*_GONE):
            total += process.memory_info().rss
    return total
