import functools
import gzip
import hashlib
import http.server
import re
import runpy
import struct
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import MNIST

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL_IMAGENET = ["--epochs=1", "--image-size=32", "--batch-size=4"]


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--device=cpu", *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    # Steps this small are several times slower on many threads when the machine is busy.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def write_classes(folder, per_class, colours=("red", "blue")):
    for colour in colours:
        (folder / colour).mkdir(parents=True)
        for index in range(per_class):
            Image.new("RGB", (48, 40), colour).save(folder / colour / f"{index}.jpg")


def write_digits(folder):
    """Gzipped IDX files in which digit n is a bright bar at height n."""
    folder.mkdir(parents=True)
    labels = np.arange(640, dtype=np.uint8) % 10
    images = np.zeros((640, 28, 28), np.uint8)
    images[np.arange(640), 4 + 2 * labels] = 255
    for split in ("train", "t10k"):
        for kind, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            path = folder / f"{split}-{kind}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes()))


def last_percentage(label, output):
    return float(re.findall(rf"{label} ([\d.]+)%", output)[-1])


def test_imagenet_learns_the_generated_set(run_example):
    output = run_example("imagenet.py", "--epochs=2", "--image-size=32")
    assert last_percentage("top-1", output) > 40  # Chance is 12.5.


@pytest.mark.parametrize("loader", ["threadloader", "torch"])
def test_imagenet_takes_train_and_val(run_example, tmp_path, loader):
    write_classes(tmp_path / "train", 4)
    write_classes(tmp_path / "val", 1)
    output = run_example("imagenet.py", tmp_path, "--loader", loader, *SMALL_IMAGENET)
    assert "8 training and 2 validation images, 2 classes" in output
    assert last_percentage("top-5", output) == 100


def test_imagenet_holds_out_a_tenth_of_plain_class_folders(run_example, tmp_path):
    write_classes(tmp_path, 5)
    assert "9 training and 1 validation" in run_example("imagenet.py", tmp_path, *SMALL_IMAGENET)


def test_imagenet_goes_on_from_its_checkpoint(run_example, tmp_path):
    write_classes(tmp_path, 5)
    arguments = ["imagenet.py", tmp_path, *SMALL_IMAGENET, "--checkpoint=run.pt"]
    run_example(*arguments)
    assert re.findall(r"^epoch (\d)", run_example(*arguments, "--epochs=2"), re.MULTILINE) == ["2"]


@pytest.mark.parametrize(
    "flags", ["--checkpoint=run.pt --loader=torch", "--checkpoint=typo/run.pt", "--save-every=0"]
)
def test_imagenet_refuses_a_checkpoint_that_it_could_not_save(run_example, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        run_example("imagenet.py", *flags.split())
    assert f"error: {flags.partition('=')[0]}" in capsys.readouterr().err


def test_imagenet_refuses_splits_whose_labels_disagree(run_example, tmp_path):
    write_classes(tmp_path / "train", 1)
    write_classes(tmp_path / "val", 1, colours=["red"])
    with pytest.raises(SystemExit, match="same class folders"):
        run_example("imagenet.py", tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("imagenet.py", "one subfolder per class"), ("mnist.py", "Found neither")]
)
def test_an_empty_folder_gets_a_message(run_example, tmp_path, name, message):
    with pytest.raises(SystemExit, match=message):
        run_example(name, tmp_path)


@pytest.mark.parametrize(("loader", "layout"), [("threadloader", "MNIST/raw"), ("torch", ".")])
def test_mnist_learns_from_gzipped_files_and_writes_nothing(run_example, tmp_path, loader, layout):
    write_digits(tmp_path / "digits" / layout)
    before = sorted(tmp_path.rglob("*"))
    output = run_example("mnist.py", tmp_path / "digits", "--loader", loader)
    assert last_percentage("accuracy", output) > 90
    assert sorted(tmp_path.rglob("*")) == before


def test_mnist_reads_the_real_files(shared_data):
    load_mnist = runpy.run_path(str(EXAMPLES / "mnist.py"))["load_mnist"]
    assert [len(split) for split in load_mnist(shared_data("mnist"))] == [60_000, 10_000]


def test_mnist_downloads_when_given_no_folder(run_example, tmp_path, monkeypatch):
    mirror = tmp_path / "mirror"
    write_digits(mirror)
    checksums = [(f.name, hashlib.md5(f.read_bytes()).hexdigest()) for f in mirror.iterdir()]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mirror)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(MNIST, "resources", checksums)
        threading.Thread(target=server.serve_forever).start()
        try:
            output = run_example("mnist.py")
        finally:
            server.shutdown()
    assert last_percentage("accuracy", output) > 90
    assert (tmp_path / "data" / "MNIST" / "raw" / "t10k-labels-idx1-ubyte").is_file()


@pytest.mark.parametrize(
    ("name", "libraries", "flags", "start_from"),
    [
        ("finetune_timm.py", ["timm"], ["--model=test_resnet"], "--weights"),
        ("finetune_huggingface.py", ["datasets", "transformers"], [], "--model"),
    ],
)
def test_fine_tuning_verifies_learns_and_goes_on_from_saved_weights(
    run_example, tmp_path, monkeypatch, name, libraries, flags, start_from
):
    if "datasets" in [pytest.importorskip(library).__name__ for library in libraries]:
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    write_classes(tmp_path / "photos", 8)
    arguments = [name, tmp_path / "photos", "--image-size=32", "--batch-size=8", *flags]

    def losses(*more):
        output = run_example(*arguments, *more)
        assert "The same: 4 batches in 2 epochs, bit for bit." in output
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]

    first, *_, last = losses("--epochs=8", "--lr=0.003", "--save=trained")
    assert last < first * 0.7
    assert losses("--epochs=1", start_from, "trained")[0] < first * 0.7


def test_hdf5_learns(capsys):
    pytest.importorskip("h5py")
    runpy.run_path(str(EXAMPLES / "hdf5.py"))["main"](["--epochs=3"])
    first, _, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first / 2


def test_the_manuals_first_script_runs(monkeypatch, capsys, tmp_path):
    page = (EXAMPLES.parent / "docs" / "quickstart.md").read_text("utf-8")
    write_classes(tmp_path, 3)
    monkeypatch.setattr(sys, "argv", ["train.py", str(tmp_path)])
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    output = capsys.readouterr().out
    assert "The same" in output and "epoch 1: loss" in output and "images (native)" in output
    for report in (names["loader"].explain(), names["loader"].stats()):
        assert repr(report) == str(report)
