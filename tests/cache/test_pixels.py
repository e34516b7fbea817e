import io
import random
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision import transforms as v1

from tests.cache.loading import assert_unchanged, own_dataset, settle, watch_reads
from tests.loaders import Samples, forked_loader
from tests.pictures import encode, eval_recipe, make_folder, picture, train_recipe
from threadloader import DataLoader, fuse
from threadloader.cache.cache import Cache
from threadloader.cache.store import ENTRY_BYTES
from threadloader.datasets import ImageFolder
from threadloader.images import kernel, probes

pytestmark = pytest.mark.skipif(
    bool(kernel.MISSING) or not probes.is_exact("decode"), reason="needs deferred images"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = make_folder(tmp_path_factory.mktemp("photos"), 11)
    picture(61, 47).convert("L").save(root / "class1/grey.jpg")
    settle()
    return root


def from_stream(path):
    with open(path, "rb") as file:
        image = Image.open(file)
        image.load()
        return image


def two_views(image):
    return eval_recipe(v1, 20)(image), train_recipe(v1)(image)


def paint(image):
    image.putpixel((1, 1), (random.randrange(256), 0, 0))
    return v1.functional.pil_to_tensor(image.crop((0, 0, 9, 9)))


OPENERS = {
    "path": Image.open,
    "Path": lambda path: Image.open(Path(path)),
    "stream": from_stream,
    "bytes": lambda path: Image.open(io.BytesIO(Path(path).read_bytes())),
}


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
@pytest.mark.parametrize("transform", [train_recipe(v1), eval_recipe(v1), paint])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_own_dataset_is_served_once_for_each_file(folder, opener, transform, workers):
    dataset = own_dataset(folder, transform, opener)
    assert assert_unchanged(dataset, num_workers=workers)[0] == [0, 12, 12]


@pytest.mark.parametrize("size", [1, 30_000, "9MB"])
def test_the_batches_are_those_of_torchs_workers(folder, size):
    dataset = own_dataset(folder, two_views)
    loader = DataLoader(dataset, 2, num_workers=2, cache=size)
    list(loader)
    torch.manual_seed(0)
    ours = list(loader)
    torch.manual_seed(0)
    torch.testing.assert_close(ours, list(forked_loader(dataset, 2, num_workers=2)), rtol=0, atol=0)


def test_a_resize_and_a_centre_crop_are_kept_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(Cache, "slowness", 0)  # or one slow read would have the file kept too
    (tmp_path / "a").mkdir()
    picture(90, 61).save(tmp_path / "a/1.jpg")
    assert assert_unchanged(own_dataset(tmp_path, eval_recipe(v1)))[1][2] == 3072 + ENTRY_BYTES


def test_a_resize_that_turns_out_to_vary_ends_with_the_decoded_pixels(folder):
    def shrink(image):
        return np.asarray(image.resize((random.randrange(9, 39), 9)))[:, :9].copy()

    hits, sizes = assert_unchanged(own_dataset(folder, shrink), epochs=5)
    assert hits[3:] == [12, 12] and sizes[3] == sizes[4]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_a_replaced_file_is_noticed(tmp_path, monkeypatch, opener, format):
    watch_reads(monkeypatch, 0.02)
    (tmp_path / "a").mkdir()
    (path := tmp_path / "a/1").touch()
    write = lambda epoch: path.write_bytes(encode(picture(50, 40, epoch // 2), format))  # noqa: E731
    dataset = own_dataset(tmp_path, train_recipe(v1), opener)
    assert assert_unchanged(dataset, epochs=4, between=write)[0] == [0, 1, 0, 1]


class Subclass(ImageFolder):
    pass


def with_fuse(root, recipe):
    paths, transform = sorted(root.glob("*/*")), fuse(recipe, reduced_decode=True)
    return Samples(len(paths), lambda _, index: transform(paths[index]))


def sample_by_sample(root, recipe):
    return datasets.ImageFolder(root, v1.Compose([recipe, lambda tensor: tensor + 1]))


@pytest.mark.parametrize("make", [own_dataset, Subclass, with_fuse, sample_by_sample])
@pytest.mark.parametrize("room", [1.5, 20])
def test_slow_storage_is_read_only_once(folder, monkeypatch, make, room):
    reads, dataset = watch_reads(monkeypatch, 0.02), make(folder, train_recipe(v1, 8))
    size = int(room * sum(path.stat().st_size for path in folder.glob("*/*")))
    assert assert_unchanged(dataset, size, num_workers=1)[0] == [0, 12, 12]
    assert len(reads) == 12


def test_a_stream_is_served_by_the_contents_of_its_files(folder):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for path in sorted(folder.glob("*/*")):
                yield train_recipe(v1)(OPENERS["bytes"](path).convert("RGB"))

    assert assert_unchanged(Stream(), shuffle=False, num_workers=1)[0] == [0, 12, 12]


def test_an_image_that_the_dataset_keeps_does_not_keep_the_cache(folder):
    kept = []
    loader = DataLoader(own_dataset(folder, lambda image: kept.append(image) or 0), cache="1MB")
    for _ in range(2):
        list(loader), [image.getpixel((0, 0)) for image in kept[:6]]
    memory = weakref.ref(loader._epoch_control.history.cache._store.memory)
    loader.close()
    assert memory() is None
    assert [image.tobytes() for image in kept[:12]] == [image.tobytes() for image in kept[12:]]


def test_explain_judges_an_own_dataset_by_its_latest_epoch(folder):
    dataset = own_dataset(folder, train_recipe(v1))
    loader = DataLoader(dataset, 4, num_workers=2)
    assert "cache" not in loader.explain()
    list(loader)
    size = re.search(r'cache="(\S+)" would hold every image, for about', loader.explain())[1]
    hits, sizes = assert_unchanged(dataset, size)
    assert hits == [0, 12, 12] and sizes[0] > 0.8 * DataLoader(dataset, cache=size).cache


@pytest.mark.parametrize(
    ("options", "why"), [({}, "opens no image file"), ({"native": False}, "native=False")]
)
def test_explain_says_why_a_cache_stays_empty(options, why):
    loader = DataLoader(range(4), cache="1MB", **options)
    list(loader)
    assert re.search(f"cache: +it stays empty, since .*{why}", loader.explain())
