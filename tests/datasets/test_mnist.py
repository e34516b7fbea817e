import gzip
import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
import torchvision

from tests.datasets.files import idx_bytes
from threadloader.datasets import MNIST, mnist

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 28, 28), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5], np.uint8)


@pytest.fixture(autouse=True)
def no_real_mirror(monkeypatch):
    monkeypatch.setattr(mnist, "_MIRRORS", ())


def write_files(folder, ending=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for name in mnist._CHECKSUMS:
        data = idx_bytes((IMAGES if "images" in name else LABELS)[: 5 if "train" in name else 2])
        (folder / f"{name}{ending}").write_bytes(gzip.compress(data) if ending else data)
    return folder


@pytest.mark.parametrize("train", [True, False])
def test_the_real_files_equal_torchvisions(shared_data, tmp_path, train):
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for name, md5 in mnist._CHECKSUMS.items():
        packed = (shared_data("mnist") / f"MNIST/raw/{name}.gz").read_bytes()
        assert hashlib.md5(packed).hexdigest() == md5
        (tmp_path / "MNIST/raw" / name).write_bytes(gzip.decompress(packed))
    ours = MNIST(shared_data("mnist"), train, target_transform=str)
    theirs = torchvision.datasets.MNIST(tmp_path, train, target_transform=str)
    torch.testing.assert_close((ours.data, ours.targets), (theirs.data, theirs.targets))
    assert (len(ours), ours.class_to_idx) == (len(theirs), theirs.class_to_idx)
    assert all(ours[index] == theirs[index] for index in (0, 77, -1))


@pytest.mark.parametrize("ending", ["", ".gz"])
@pytest.mark.parametrize("place", [".", "MNIST/raw"])
def test_reads_either_layout_without_writing(tmp_path, place, ending):
    write_files(tmp_path / place, ending)
    before = sorted(tmp_path.rglob("*"))
    dataset = MNIST(str(tmp_path), transform=np.asarray, download=True)
    assert np.array_equal(dataset[2][0], IMAGES[2]) and dataset[2][1] == 4
    assert (len(dataset), len(MNIST(tmp_path, train=False))) == (5, 2)
    assert sorted(tmp_path.rglob("*")) == before


def test_errors_name_the_files(tmp_path):
    with pytest.raises(RuntimeError, match="train-images-idx3-ubyte.*download=True"):
        MNIST(tmp_path)
    (write_files(tmp_path) / "train-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS[:4]))
    with pytest.raises(ValueError, match="5 images but .*train-labels.* 4 labels"):
        MNIST(tmp_path)


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    """The folders of two mirrors on a loopback server."""
    first = write_files(tmp_path / "served/first")
    second = shutil.copytree(first, tmp_path / "served/second")
    checksums = {path.stem: hashlib.md5(path.read_bytes()).hexdigest() for path in first.iterdir()}
    handler = partial(SimpleHTTPRequestHandler, directory=first.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(mnist, "_MIRRORS", [f"{address}/first/", f"{address}/second/"])
        monkeypatch.setattr(mnist, "_CHECKSUMS", checksums)
        monkeypatch.setenv("no_proxy", "*")
        yield first, second
        server.shutdown()


def test_downloads_from_the_first_mirror_that_has_the_right_bytes(mirrors, tmp_path):
    (mirrors[0] / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(IMAGES + 1)))
    (mirrors[0] / "train-labels-idx1-ubyte.gz").unlink()
    dataset = MNIST(tmp_path / "root", download=True)
    assert np.array_equal(dataset.data, IMAGES) and np.array_equal(dataset.targets, LABELS)
    saved = {path.name for path in (tmp_path / "root/MNIST/raw").iterdir()}
    assert saved == {f"{name}.gz" for name in mnist._CHECKSUMS}


def test_a_failed_download_says_why_and_leaves_no_file(mirrors, tmp_path):
    (mirrors[0] / "train-images-idx3-ubyte.gz").write_bytes(b"<html>Please sign in</html>")
    (mirrors[1] / "train-images-idx3-ubyte.gz").unlink()
    with pytest.raises(RuntimeError, match=r"(?s)train-images.*MNIST.raw.*checksum.*404"):
        MNIST(tmp_path / "root", download=True)
    assert not any((tmp_path / "root").rglob("train-images*"))
