"""examples/imagenet.py on two gloo ranks: two epochs of four steps."""

import shutil
import subprocess
import sys

import pytest
import torch

from tests.integrations.checks import child_environment, free_port
from tests.loaders import assert_same
from tests.pictures import make_folder

pytest.importorskip("torchvision")

COUNT = 16


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """A class for each picture, so that a label names it."""
    root = tmp_path_factory.mktemp("pictures")
    shutil.copytree(make_folder(root / "train", COUNT, classes=COUNT), root / "val")
    return root


def torchrun(pictures, folder, kill_at_step=0):
    """Gives its result, and the labels of each rank in the order in which it trained on them."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = ["-m", "tests.integrations.watched_example", folder, str(kill_at_step), pictures]
    options = ["--device=cpu", "--epochs=2", "--batch-size=2", "--image-size=32", "--workers=2"]
    saving = [f"--checkpoint={folder / 'run.pt'}", "--save-every=2"]
    result = subprocess.run(
        [sys.executable, *launcher, f"--master-port={free_port()}", *script, *options, *saving],
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (result.returncode != 0) == bool(kill_at_step), result.stderr
    logs = [(folder / f"labels{rank}").read_text() for rank in range(2)]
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
