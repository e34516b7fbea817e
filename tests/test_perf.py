"""The runs in perf/ that need other hardware, tried on the CPU so that they keep working."""

import sys

from perf import gpu
from tests.pictures import make_folder


def test_the_run_for_a_gpu_host(tmp_path, monkeypatch, capsys):
    options = "--device cpu --workers 1 2 --batch-size 2 --seconds 0 --rounds 1"
    monkeypatch.setattr(sys, "argv", ["gpu", str(make_folder(tmp_path)), *options.split()])
    assert gpu.main() == 0
    rows = [line.split("|")[1:3] for line in capsys.readouterr().out.splitlines() if "/s" in line]
    assert [" ".join(map(str.strip, row)) for row in rows] == [
        f"{name} {workers}" for name in ("OwnDataset", "ImageFolder") for workers in (1, 2)
    ]
