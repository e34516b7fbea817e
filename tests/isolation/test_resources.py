"""Files that were opened before the loader started, and what a worker's end frees."""

# ruff: noqa: SIM115

import atexit
import bz2
import csv
import gc
import gzip
import io
import mmap
import multiprocessing
import os
import tarfile
import time
import weakref

import psutil
import pytest
from PIL import Image

from tests.loaders import Samples, needs_posix
from threadloader import DataLoader, shared

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:This DataLoader will create", "ignore:Workers take turns"
)
DATA = bytes(range(48, 120))


def in_a_tar(path):
    with tarfile.open(path.with_suffix(".tar"), "w") as archive:
        archive.add(path, "data")
    return tarfile.open(path.with_suffix(".tar")).extractfile("data")


def compressed(module):
    return lambda path: path.write_bytes(module.compress(DATA)) and module.open(path)


def mapped(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@pytest.mark.parametrize(
    "opened",
    [
        open,
        lambda path: open(path, "rb"),
        io.FileIO,
        in_a_tar,
        *map(compressed, (gzip, bz2)),
        mapped,
        lambda p: open(p, "r+b"),
    ],
)
def test_each_sample_finds_the_position_that_it_sought(opened, tmp_path):
    def load(dataset, index):
        dataset.file.seek(index)
        time.sleep(0.001)
        return ord(dataset.file.read(1))

    (tmp_path / "data").write_bytes(DATA)
    with opened(tmp_path / "data") as file:
        assert bytes(DataLoader(Samples(len(DATA), load, file=file), None, num_workers=3)) == DATA


def test_each_worker_goes_on_from_the_programs_position(tmp_path):
    (tmp_path / "rows").write_bytes(b"head\r\na\r\nb\r\n")
    with open(tmp_path / "rows", newline="") as file:
        file.readline()
        loader = DataLoader(Samples(4, lambda *_: file.readline()), None, num_workers=2)
        assert list(loader) == list(loader) == ["a\r\n", "a\r\n", "b\r\n", "b\r\n"]
        assert file.readline() == "a\r\n"
        with pytest.raises(RuntimeError, match="dataset.rows is an iterator"):
            list(
                DataLoader(
                    Samples(1, lambda s, _: next(s.rows), rows=csv.reader(file)), num_workers=1
                )
            )


def test_images_that_are_opened_and_not_yet_loaded(tmp_path):
    for level in range(4):
        Image.new("L", (9, 9), level).save(tmp_path / f"{level}.png")
    images = [Image.open(tmp_path / f"{level}.png") for level in range(4)]
    loader = DataLoader(
        Samples(8, lambda _, i: images[i // 2].getpixel((0, 0))), None, num_workers=2
    )
    assert list(loader) == list(loader) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert [image.getpixel((0, 0)) for image in images] == [0, 1, 2, 3]


@needs_posix
def test_a_workers_end_closes_its_descriptors_and_no_others():
    others = shared([])

    def load(dataset, index):
        dataset.itself = dataset
        dataset.opened += [os.open(__file__, os.O_RDONLY), *os.pipe(), open(__file__)]
        os.close(os.open(__file__, os.O_RDONLY))
        others.append(os.fdopen(os.open(__file__, os.O_RDONLY)))
        return index

    gc.collect()
    before = psutil.Process().num_fds()
    list(DataLoader(Samples(4, load, opened=[]), num_workers=2))
    assert psutil.Process().num_fds() == before + 4
    for file in others:
        with file:
            assert file.read(1) == '"'


def test_and_drops_its_atexit_entries():
    alive = shared(weakref.WeakSet())

    def load(dataset, index):
        alive.add(dataset)
        return atexit.register(dataset.__len__) and index

    list(DataLoader(Samples(2, load), num_workers=2))
    assert not alive


def test_each_worker_has_a_process_id_of_its_own():
    def load(dataset, index):
        process = multiprocessing.current_process()
        return os.getpid(), process.pid, process._identity[0]

    samples = list(DataLoader(Samples(4, load), None, num_workers=2))
    assert samples[:2] == samples[2:] and all(own == named for own, named, _ in samples)
    assert len({os.getpid(), samples[0][0], samples[1][0]}) == 3 and samples[0][2] != samples[1][2]
