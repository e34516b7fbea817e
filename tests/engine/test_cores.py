import os

import pytest

from threadloader import DataLoader
from threadloader.engine import cores

V2 = {"proc/self/cgroup": "0::/pod/job\n", "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n"}
V1 = {
    "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    "allowed, variables, files, expected",
    [
        (24, {}, {}, 24),
        (6, {}, V2, 6),
        (24, {}, V2 | {"sys/fs/cgroup/pod/cpu.max": "400000 100000\n"}, 4),
        (24, {}, V2 | {"sys/fs/cgroup/cpu.max": "20000 100000\n"}, 1),
        (24, {}, V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n"}, 3),
        (24, {}, V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, 24),
        (24, {"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "64"}, {}, 6),
        (4, {"LOCAL_WORLD_SIZE": "4"}, {}, 1),
        (24, {"LOCAL_WORLD_SIZE": "2"}, V2 | {"sys/fs/cgroup/cpu.max": "8 1\n"}, 4),
        (24, {"SLURM_NTASKS_PER_NODE": "4"}, {}, 6),
        (6, {"SLURM_NTASKS_PER_NODE": "4"}, {}, 6),
        (3, {"SLURM_TASKS_PER_NODE": "8", "WORLD_SIZE": "8"}, {}, 3),
        (24, {"SLURM_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "1"}, {}, 3),
        (24, {"SLURM_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "2"}, {}, 6),
        (24, {"SLURM_TASKS_PER_NODE": "8", "SLURM_STEP_TASKS_PER_NODE": "2"}, {}, 12),
        (8, {"SLURM_TASKS_PER_NODE": "2", "SLURM_CPUS_ON_NODE": "8"}, {}, 4),
        (8, {"SLURM_TASKS_PER_NODE": "1", "LOCAL_WORLD_SIZE": "4"}, {}, 2),
        (6, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, {}, 6),
        (8, {"LOCAL_SIZE": "2"}, {}, 4),
        (24, {"WORLD_SIZE": "2"}, {}, 12),
        (24, {"LOCAL_WORLD_SIZE": "nonsense"}, {"proc/self/cgroup": "nonsense"}, 24),
    ],
)
def test_automatic_workers(allowed, variables, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 24)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(os, "environ", variables)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.automatic_workers(tmp_path) == expected


@pytest.mark.parametrize("variable", ["LOCAL_WORLD_SIZE", "LOCAL_SIZE"])
@pytest.mark.parametrize("own, launchers, expected", [(16, 128, 16), (64, 128, 16), (64, 64, 8)])
def test_a_launcher_that_binds_its_ranks(variable, own, launchers, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    masks = {0: range(own), os.getppid(): range(launchers)}
    monkeypatch.setattr(os, "sched_getaffinity", masks.get, raising=False)
    monkeypatch.setattr(os, "environ", {variable: "8"})
    assert cores.automatic_workers(tmp_path) == expected


def test_the_loader_takes_it():
    loader = DataLoader(range(4), None, num_workers="auto", persistent_workers=True)
    assert loader.num_workers == cores.automatic_workers() and list(loader) == [0, 1, 2, 3]
