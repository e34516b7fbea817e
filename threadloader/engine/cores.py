"""How many workers `num_workers="auto"` means."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..control_groups import control_groups

# How launchers count a job's processes on this host. torchrun and DeepSpeed start them as their
# children, and may be one task of MPI's or Slurm's, so they come first.
_CHILDREN_OF_LAUNCHER = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
_MPI_RANKS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
# More than one accelerator's worth of decoding only adds prefetched batches.
_MOST_WORKERS = 32


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def automatic_workers(root: Path = Path("/")) -> int:
    """This rank's share of the cores that the process may use."""
    allowed, on_host = usable_cpus(), _number("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1
    tasks = _number(*_MPI_RANKS) or _slurm_tasks()
    children = _number(*_CHILDREN_OF_LAUNCHER)
    # Lightning's own launcher gives only the total. One host is the cautious reading.
    ranks = children or tasks or min(_number("WORLD_SIZE"), 8) or 1
    if not children and tasks and allowed * ranks <= on_host:
        share: float = allowed  # Slurm and mpirun bind each rank to cores of its own
    else:
        # A launcher may bind a rank to a part of its own cores, which some ranks then share.
        share = min(allowed, max(allowed, min(_parents_cpus(), on_host)) / ranks)
    quota = min(_quotas(root), default=math.inf) / ranks
    return max(1, int(min(share, quota + 0.5, _MOST_WORKERS)))


def _number(*names: str) -> int:
    """The first of these environment variables that holds a number, or 0."""
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _slurm_tasks() -> int:
    """The tasks on this node, from a list such as "8(x2),4" that covers all nodes. Or 0."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or "")
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID")
    return by_node[node] if node < len(by_node) else _number("SLURM_NTASKS_PER_NODE")


def _parents_cpus() -> int:
    with suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(os.getppid()))
    return 0


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limits, in cores, of this process's control groups and their ancestors."""
    for folder, version in control_groups("cpu", root):
        files = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            if quota > 0:
                yield quota / period
