"""examples/imagenet.py on gloo ranks. On two, it takes two epochs of four steps."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests import s3
from tests.integrations.checks import child_environment, free_port
from tests.loaders import assert_same
from tests.pictures import make_folder

pytest.importorskip("torchvision")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs libuv")

COUNT = 16


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """A class for each picture, so that a label names it."""
    root = tmp_path_factory.mktemp("pictures")
    shutil.copytree(make_folder(root / "train", COUNT, classes=COUNT), root / "val")
    return root


def torchrun(pictures, folder, *more, kill_at_step=0, ranks=2):
    """Gives its result, and the labels of each rank in the order in which it trained on them."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = ["-m", "tests.integrations.watched_example", folder, str(kill_at_step), pictures]
    options = ["--device=cpu", "--epochs=2", "--batch-size=2", "--image-size=32", "--workers=2"]
    saving = [f"--checkpoint={folder / 'run.pt'}", "--save-every=2", *more]
    result = subprocess.run(
        [sys.executable, *launcher, *script, *options, *saving],
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (result.returncode != 0) == bool(kill_at_step), result.stderr
    logs = [(folder / f"labels{rank}").read_text() for rank in range(ranks)]
    return result.stdout, [list(map(int, log.split())) for log in logs]


@pytest.fixture(scope="module")
def left_alone(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    _, labels = torchrun(pictures, folder)
    return labels, torch.load(folder / "run.pt")["model"]


def test_the_shards_are_disjoint_and_complete(left_alone):
    (first, second), _ = left_alone
    assert sorted(first[:8] + second[:8]) == sorted(first[8:] + second[8:]) == list(range(COUNT))
    assert first[:8] != first[8:]


def test_a_run_killed_mid_epoch_ends_with_the_same_weights(pictures, left_alone, tmp_path):
    all_labels, weights = left_alone
    torchrun(pictures, tmp_path, kill_at_step=4)
    output, labels = torchrun(pictures, tmp_path)
    assert "Resuming at epoch 1, after 2 of its steps." in output
    assert labels == [each[4:] for each in all_labels]
    assert_same(torch.load(tmp_path / "run.pt")["model"], weights)


def test_a_job_on_a_bucket_is_killed_and_goes_on_with_fewer_ranks(
    pictures, s3_endpoint, tmp_path, monkeypatch
):
    s3.client(s3_endpoint).put(f"{pictures}/", "data/job/", recursive=True)
    monkeypatch.setenv("FSSPEC_S3", json.dumps(s3.options(s3_endpoint)))
    _, before = torchrun("s3://data/job", tmp_path, "--batch-size=1", kill_at_step=4, ranks=3)
    _, (first, second) = torchrun("s3://data/job", tmp_path, "--batch-size=3")
    saved = [label for rank in before for label in rank[:2]]  # the rest died with the job
    assert sorted(saved + first[:5] + second[:5]) == list(range(COUNT))
    assert sorted(first[5:] + second[5:]) == list(range(COUNT))
