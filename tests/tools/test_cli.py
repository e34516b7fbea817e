import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import threadloader
from threadloader.images import kernel
from threadloader.tools.bench.photos import write_photos
from threadloader.tools.cli import main


def test_bench_runs_from_anywhere_without_torchvision(tmp_path):
    write_photos(tmp_path / "photos", 3)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import sys; sys.modules['torchvision'] = None"
    )
    search_path = [tmp_path / "site", Path(threadloader.__file__).parents[1]]
    output = subprocess.run(
        [sys.executable, "-m", "threadloader", "bench", "photos"]
        + ["--workers=1", "--batch-size=2", "--seconds=0.01"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_path))},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    assert "float32 batches of 2, threadloader's ImageFolder and transforms" in output
    assert re.findall(r"^(train|eval):", output, re.MULTILINE) == ["train", "eval"]
    rows = re.findall(r"^\| (\w+) +\| +[1-9][\d,]* \|.* ms \|.* MB \|$", output, re.MULTILINE)
    assert rows == ["torch", "threadloader"] * 2


def test_a_bad_folder_gives_a_message_and_a_failing_status(tmp_path, capsys):
    assert main(["bench", str(tmp_path / "typo")]) == 1
    output, message = capsys.readouterr()
    assert f"{tmp_path / 'typo'} does not exist" in message
    assert not output


@pytest.mark.parametrize(
    "flag", ["--workers=0", "--batch-size=1.5", "--seconds=-1", "--seconds=nan", "--seconds=long"]
)
def test_a_bad_number_is_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", flag])
    assert "number above 0" in capsys.readouterr().err


def test_the_version_says_when_the_kernel_is_missing(capsys, monkeypatch):
    monkeypatch.setattr(kernel, "MISSING", "Lost at 100%.")
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"threadloader {threadloader.__version__}. Lost at 100%.\n"


def test_a_command_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "COMMAND" in capsys.readouterr().err
