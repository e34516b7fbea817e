import os
import subprocess
import sys

import pytest

from tests.images.rendering import with_size
from tests.pictures import encode, make_folder, picture
from threadloader.tools.cli import main


@pytest.fixture
def check(capsys):
    def run(*arguments):
        return main(["check", *map(str, arguments)]), *capsys.readouterr()

    return run


def test_sums_up_formats_by_content_and_sizes(tmp_path, check):
    (tmp_path / "deep/er").mkdir(parents=True)
    picture(30, 20).save(tmp_path / "a.jpg")
    picture(8, 9).save(tmp_path / "deep/b.JPG")
    picture(50, 60).save(tmp_path / "deep/er/c.jpg", "PNG")
    for no_image in ("._a.jpg", "notes.txt"):
        (tmp_path / no_image).touch()
    status, report, progress = check(tmp_path)
    assert status == 0 and "0/3" in progress
    assert [line.split()[:2] for line in report.splitlines()[1:3]] == [["JPEG", "2"], ["PNG", "1"]]
    assert "smallest 8 x 9, median 30 x 20, largest 50 x 60" in report
    assert report.endswith("3 good, 0 bad\n")


@pytest.mark.parametrize("workers", [1, 5])
def test_lists_each_bad_file_in_order_with_its_reason(tmp_path, check, workers):
    folder, jpeg = make_folder(tmp_path, count=40) / "class1", encode(picture(40, 40))
    bad = {
        "cut.jpg": (jpeg[:-50], "truncated"),
        "cut.png": (encode(picture(40, 40), "PNG")[:-500], "truncated"),
        "empty.jpg": (b"", "the file is empty"),
        "page.jpg": (b"<html>Not found</html>", "cannot identify"),
        "vast.jpg": (with_size(jpeg, 60000, 60000), "pixels"),
    }
    for name, (data, _) in bad.items():
        (folder / name).write_bytes(data)
    if os.name == "posix":
        (folder / "x-link.jpg").symlink_to("nowhere")
        os.mkfifo(folder / "y-pipe.jpg")
        bad |= {"x-link.jpg": (None, "No such file"), "y-pipe.jpg": (None, "not a regular file")}
    status, report, _ = check(tmp_path, "--workers", workers)
    assert status == 1 and report.endswith(f"40 good, {len(bad)} bad\n")
    for line, (name, (_, reason)) in zip(report.splitlines(), bad.items(), strict=False):
        assert line.startswith(f"{folder / name}: ") and reason in line and line.count(name) == 1


@pytest.mark.parametrize("name", ["absent", "empty", "file.jpg"])
def test_a_folder_without_images_is_an_error(tmp_path, check, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file.jpg").touch()
    status, report, complaint = check(tmp_path / name)
    assert (status, report) == (2, "") and str(tmp_path / name) in complaint.replace("\\\\", "\\")


def test_the_command_prints_any_name_to_any_terminal(tmp_path):
    (tmp_path / "猫.jpg").touch()
    command = [sys.executable, "-m", "threadloader", "check", tmp_path]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(command, env=ascii_only, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "\\u732b.jpg: the file is empty" in result.stdout
    assert result.stdout.endswith("0 good, 1 bad\n")


def test_real_odd_files(shared_data, check):
    status, report, _ = check(shared_data("images/derived"))
    bad = {os.path.basename(line.split(": ")[0]) for line in report.splitlines() if "/" in line}
    assert status == 1
    optional = {name for name in bad if "webp" in name or "avif" in name}  # Pillow may lack these
    assert bad - optional == {"cat_half_downloaded.jpg", "cat_no_eoi.jpg"}
