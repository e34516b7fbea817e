import json
import os
import subprocess
import sys

import pytest

from tests.integrations.checks import child_environment
from tests.loaders import needs_posix
from threadloader import DataLoader
from threadloader.tools.cli import main

SCRIPT = """
import json, multiprocessing, os, sys
from torch.utils.data import DataLoader
import neighbour

class Pids:
    def __len__(self): return 4
    def __getitem__(self, index): return index, neighbour.on_a_thread()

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
    (tmp_path / "code" / "neighbour.py").write_text(
        "import threading\non_a_thread = lambda: threading.current_thread().name != 'MainThread'"
    )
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


ABOUT_ITSELF = """
import atexit, os, pickle, sys

class Config: pass

def main():
    os.chdir("..")
    top = sys.modules["__main__"]
    spec = top.__spec__ and top.__spec__.name
    print(sys.argv, sys.path[0], top.__file__, spec, top.__package__, sorted(vars(top)))
    atexit.register(lambda: print(pickle.loads(pickle.dumps(Config())).__class__))
    sys.exit(3)

if __name__ == "__main__":
    main()
"""
COMMAND = f"#!{sys.executable}\nfrom project.train import main\nmain()"


def python(folder, *arguments):
    search_path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment = child_environment(PATH=search_path)
    environment["PYTHONPATH"] += f"{os.pathsep}{folder}"
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "program",
    [["project/train.py"], ["-m", "project"], pytest.param(["trainer"], marks=needs_posix)],
)
def test_a_program_sees_what_it_sees_under_python(tmp_path, program):
    files = {"project/train.py": ABOUT_ITSELF, "project/__main__.py": ABOUT_ITSELF}
    for name, text in (files | {"bin/trainer": COMMAND}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    arguments = ["--seed", "x", "-m", "--report"]
    ours = python(tmp_path, "-m", "threadloader", "run", *program, *arguments)
    plain = [str(tmp_path / "bin/trainer")] if program == ["trainer"] else program
    theirs = python(tmp_path, *plain, *arguments)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, theirs.stdout, "")
    assert "Config" in ours.stdout.splitlines()[1]


def test_the_options_reach_each_loader_and_the_report_names_them_all(tmp_path):
    (tmp_path / "train.py").write_text(
        "import threadloader, torch\n"
        "loader = torch.utils.data.DataLoader(range(9), None, True)\n"
        "print(list(loader), list(loader))\n"
        "list(threadloader.DataLoader([1, 2]))\n"
    )
    options = ["--seed", "4", "--workers", "2", "--cache", "1MB", "--report"]
    done = python(tmp_path, "-m", "threadloader", "run", *options, "train.py")
    ours = DataLoader(range(9), None, True, seed=4)
    assert done.stdout == f"{list(ours)} {list(ours)}\n"
    _, first, second = done.stderr.split("threadloader: loader ")
    assert all(each in first for each in ("route:", "cache:", "18 samples", "workers      2"))
    assert "2 samples" in second


def test_a_command_that_is_not_pythons_is_refused(capsys):
    assert main(["run", sys.executable.rpartition(os.sep)[2], "train.py"]) == 2
    assert "console script" in capsys.readouterr().err
