"""How many workers `num_workers="auto"` means."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# How torchrun, Open MPI, MPICH, DeepSpeed and Slurm count the processes of a job on this host.
_RANKS_ON_HOST = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
)
# More than one accelerator's worth of decoding only adds prefetched batches.
_MOST_WORKERS = 32


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def automatic_workers(root: Path = Path("/")) -> int:
    """This rank's share of the cores that the process may use."""
    on_host = os.cpu_count() or 1
    allowed = usable_cpus()
    ranks = _ranks_on_host()
    # Slurm and mpirun bind each rank to cores of its own, so that the mask is already a share.
    bound = "TORCHELASTIC_RUN_ID" not in os.environ and allowed * ranks <= on_host
    launched_apart = any(name in os.environ for name in _RANKS_ON_HOST[1:])
    share = allowed if bound and launched_apart else allowed / ranks
    quota = min(_quotas(root), default=math.inf) / ranks
    return max(1, int(min(share, quota + 0.5, _MOST_WORKERS)))


def _ranks_on_host() -> int:
    for name in _RANKS_ON_HOST:
        if (value := os.environ.get(name, "")).isdecimal():
            return max(int(value), 1)
    # Lightning's own launcher gives only the total. One host is the cautious reading.
    total = os.environ.get("WORLD_SIZE", "")
    return min(max(int(total), 1), 8) if total.isdecimal() else 1


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limits, in cores, of this process's control groups and their ancestors."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (
        line.split(":", 2) for line in memberships if line.count(":") > 1
    ):
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota / period
