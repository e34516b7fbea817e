import json
import subprocess
import sys

import pytest

from tests.integrations.checks import child_environment
from threadloader.cli import main

SCRIPT = """
import json, multiprocessing, os, sys
from torch.utils.data import DataLoader
import neighbour

class Pids:
    def __len__(self): return 4
    def __getitem__(self, index): return index, os.getpid() == neighbour.PID

def report(dataset):
    samples = list(DataLoader(dataset, None, num_workers=2, multiprocessing_context="spawn"))
    print(json.dumps([sys.argv, samples]), flush=True)

if __name__ == "__main__":
    report(Pids())
    rank = multiprocessing.get_context("spawn").Process(target=report, args=[Pids()])
    rank.start()
    rank.join()
    sys.exit(3)
"""


def test_a_script_runs_unedited_on_threads(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(SCRIPT)
    (tmp_path / "code" / "neighbour.py").write_text("import os; PID = os.getpid()")
    command = ["code/train.py", "--", "-h", "--lr=1", "two words"]
    result = subprocess.run(
        [sys.executable, "-m", "threadloader", "run", *command],
        cwd=tmp_path,
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 3, result.stderr
    parent, spawned = map(json.loads, result.stdout.splitlines())
    assert parent == spawned == [command, [[index, True] for index in range(4)]]


@pytest.mark.parametrize("arguments", [[], ["typo.py", "--lr=1"]])
def test_a_missing_script_gets_a_message(arguments, capsys):
    assert main(["run", *arguments]) == 2
    assert "SCRIPT must be a Python file" in capsys.readouterr().err
