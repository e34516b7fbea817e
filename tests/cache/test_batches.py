import copy
import os
import pickle
import re
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.cache.loading import assert_unchanged, settle, watch_reads
from tests.loaders import assert_same, needs_posix
from tests.pictures import encode, eval_recipe, make_folder, picture, train_recipe
from threadloader import DataLoader
from threadloader.cache.store import ENTRY_BYTES
from threadloader.datasets import ImageFolder
from threadloader.images import kernel

pytestmark = pytest.mark.skipif(bool(kernel.MISSING), reason="needs the kernel")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = make_folder(tmp_path_factory.mktemp("photos"), 21)
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(70, 45).save(root / "class0/turned.jpg", exif=exif)
    picture(61, 47).convert("L").save(root / "class1/grey.jpg")
    picture(300, 280).save(root / "class2/large.jpg", progressive=True)
    settle()
    return root


def alike(root, count=40, size=(60, 50), format="JPEG", mode="RGB"):
    (root / "a").mkdir(exist_ok=True)
    for index in range(count):
        (root / f"a/{index}.jpg").write_bytes(encode(picture(*size, index).convert(mode), format))
    settle()
    return root


STEPS = st.sampled_from(
    [
        *(v2.Resize(20), v2.Resize(50, max_size=60), v2.Resize((70, 90), interpolation=3)),
        *(v2.CenterCrop(45), v2.Pad(3, fill=(9, 0, 200)), v2.Pad(2, padding_mode="reflect")),
        *(v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(1), v2.RandomResizedCrop(8)),
        *(v2.RandomCrop(17, padding=9), v2.ColorJitter(0.4, 0.4), v2.GaussianBlur(3)),
        *(v2.RandomApply([v2.Resize(5)]), v2.ToImage()),
    ]
)


@settings(max_examples=40)
@given(
    st.lists(STEPS, max_size=3),
    st.sampled_from([v2.CenterCrop(12), v2.Resize((6, 7)), v2.RandomResizedCrop(9)]),
    st.sampled_from([1, 9_000, 120_000, 10**7]),
    st.sampled_from([{}, {}, {"exif_orientation": True}, {"reduced_decode": True}]),
    st.sampled_from([0, 1]),
)
def test_no_recipe_or_size_changes_a_batch(folder, steps, last, size, switches, seconds):
    transform = v2.Compose([*steps, last, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    with pytest.MonkeyPatch.context() as monkeypatch:
        watch_reads(monkeypatch, seconds)
        dataset = ImageFolder(folder, transform, **switches)
        hits, sizes = assert_unchanged(dataset, size, 2, batch_size=12, num_workers=1)
    assert max(sizes) <= size
    if size == 10**7 and not switches:
        assert hits == [0, 24]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("switches", [{}, {"exif_orientation": True}])
def test_real_files_of_every_kind_good_and_bad(shared_data, switches):
    dataset = ImageFolder(shared_data("images"), train_recipe(v1), **switches)
    hits, _ = assert_unchanged(dataset, "500MB", 2, batch_size=64, on_error="skip")
    assert hits[1] > 0.9 * len(dataset)


@pytest.mark.parametrize(
    ("steps", "options", "each"),
    [
        ([v1.Resize(36), v1.CenterCrop(32)], {}, 32 * 32 * 3),
        ([v1.Resize(25), v1.RandomCrop(20)], {}, 30 * 25 * 3),
        ([v1.Resize(25), v1.ColorJitter(0.3), v1.RandomCrop(20)], {}, 30 * 25 * 3),
        ([v1.RandomResizedCrop(8)], {}, 60 * 50 * 3),
        ([v1.RandomResizedCrop(8)], {"format": "PNG"}, 60 * 50 * 3),
        ([v1.RandomResizedCrop(8)], {"mode": "L"}, 60 * 50),
        ([v1.RandomResizedCrop(8)], {"mode": "L", "format": "PNG"}, 60 * 50),
        ([v1.Resize(100), v1.RandomCrop(20)], {}, 120 * 100 * 3),
    ],
)
def test_it_keeps_the_result_of_the_fixed_head(tmp_path, monkeypatch, steps, options, each):
    dataset = ImageFolder(alike(tmp_path, 6, **options), v1.Compose([*steps, v1.ToTensor()]))
    reads = watch_reads(monkeypatch)
    assert assert_unchanged(dataset) == ([0, 6, 6], [6 * (each + ENTRY_BYTES)] * 3)
    assert len(reads) == 6


def test_where_enlarged_pixels_do_not_fit_it_keeps_the_decoded_ones(tmp_path):
    dataset = ImageFolder(alike(tmp_path), eval_recipe(v1, 120))
    assert assert_unchanged(dataset, 500_000)[0] == [0, 40, 40]


def test_a_small_cache_hits_in_proportion_in_every_epoch(tmp_path, monkeypatch):
    dataset, reads = ImageFolder(alike(tmp_path), train_recipe(v1)), watch_reads(monkeypatch)
    counts = []
    hits, sizes = assert_unchanged(dataset, 96_000, 4, lambda _: counts.append(len(reads)))
    assert hits == [0, 10, 10, 10] and len(set(sizes)) == 1 and sizes[0] <= 96_000
    assert len(reads) == counts[2]  # the kernel reads the others itself


def test_on_slow_storage_it_keeps_bytes_where_pixels_do_not_fit(tmp_path, monkeypatch):
    dataset, reads = ImageFolder(alike(tmp_path), train_recipe(v1)), watch_reads(monkeypatch, 0.02)
    hits, sizes = assert_unchanged(dataset, 200_000, num_workers=1)
    assert hits == [0, 40, 40] and len(reads) == 40
    assert sizes[0] > 180_000  # what the bytes leave goes to pixels


@pytest.mark.parametrize(
    "how", ["overwritten", "renamed", "at once", pytest.param("linked", marks=needs_posix)]
)
def test_a_replaced_file_is_noticed(tmp_path, how):
    path = alike(tmp_path, 3, format="BMP") / "a/0.jpg"
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns

    def replace(epoch):  # with the same size and mtime
        target = path if how in ("overwritten", "at once") else tmp_path / str(epoch)
        target.write_bytes(encode(picture(60, 50, 100 + epoch), "BMP"))
        os.utime(target, ns=times)
        if how == "linked":
            path.unlink(), path.symlink_to(target)
        elif how == "renamed":
            target.replace(path)
        if how != "at once":
            settle()

    assert assert_unchanged(ImageFolder(tmp_path, eval_recipe(v1)), between=replace)[0] == [0, 2, 2]


def test_the_times_of_a_file_that_has_just_changed_prove_nothing(tmp_path, monkeypatch):
    path, stat = alike(tmp_path, 1, format="BMP") / "a/0.jpg", kernel.stat_files
    (frozen,) = stat((str(path),))
    monkeypatch.setattr(kernel, "stat_files", lambda paths: [frozen] * len(paths))
    monkeypatch.setattr("time.time_ns", lambda: frozen[1] + 1000)
    dataset = ImageFolder(tmp_path, eval_recipe(v1))
    write = lambda epoch: path.write_bytes(encode(picture(60, 50, epoch // 2), "BMP"))  # noqa: E731
    assert assert_unchanged(dataset, between=write)[0] == [0, 1, 0]


def test_a_touched_file_is_read_once_more_and_keeps_its_entry(tmp_path, monkeypatch):
    dataset, reads = ImageFolder(alike(tmp_path, 3), eval_recipe(v1)), watch_reads(monkeypatch)

    def touch(epoch):
        if epoch == 1:
            (tmp_path / "a/0.jpg").touch(), settle()

    hits, sizes = assert_unchanged(dataset, between=touch)
    assert (hits, len(set(sizes)), len(reads)) == ([0, 3, 3], 1, 4)


def test_a_file_that_is_deleted_or_damaged_later_fails_as_without_a_cache(tmp_path):
    def damage(epoch):
        if epoch == 1:
            (tmp_path / "a/0.jpg").unlink(), (tmp_path / "a/1.jpg").write_bytes(b"")

    dataset = ImageFolder(alike(tmp_path, 5), eval_recipe(v1))
    assert assert_unchanged(dataset, between=damage, on_error="skip")[0][:2] == [0, 3]
    with pytest.raises(FileNotFoundError, match=r"0\.jpg \(index 0\)"):
        list(DataLoader(dataset, cache="1MB"))


def test_pillows_limits_hold_for_what_is_cached(tmp_path, monkeypatch):
    cut = alike(tmp_path, 4) / "a/0.jpg"
    cut.write_bytes(cut.read_bytes()[:-300])
    picture(20, 20).save(tmp_path / "a/small.jpg")

    def change(epoch):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", epoch == 0)
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000 if epoch == 2 else None)

    assert_unchanged(ImageFolder(tmp_path, eval_recipe(v1)), between=change, on_error="skip")


def test_a_changed_head_frees_its_entries_and_a_changed_tail_keeps_them(tmp_path):
    resize, crop = v1.Resize(40), v1.RandomCrop(8)
    dataset = ImageFolder(alike(tmp_path, 6), v1.Compose([resize, crop, v1.ToTensor()]))

    def change(epoch):
        resize.size, crop.size = (40, 40, 20, 20)[epoch], (8 + epoch, 8)

    hits, sizes = assert_unchanged(dataset, epochs=4, between=change)
    assert hits == [0, 6, 0, 6] and sizes[2] < sizes[1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, {"collate_fn": list}, {"worker_init_fn": int}, {"isolation": "none"}]
)
def test_it_lasts_whoever_plans_the_batches(tmp_path, workers, options):
    dataset = ImageFolder(alike(tmp_path, 6), eval_recipe(v1))
    assert assert_unchanged(dataset, num_workers=workers, **options)[0] == [0, 6, 6]


def test_an_empty_batch_does_not_empty_it(tmp_path):
    dataset = ImageFolder(alike(tmp_path, 2), eval_recipe(v1))
    options = {"batch_size": 1, "shuffle": False, "batch_sampler": [[0], [], [1]]}
    assert assert_unchanged(dataset, collate_fn=list, **options)[0] == [0, 2, 2]


def test_a_transform_that_changes_within_an_epoch(tmp_path):
    resize = v1.Resize((20, 20))
    dataset = ImageFolder(alike(tmp_path, 4), v1.Compose([resize, v1.ToTensor()]))

    def load(loader):
        resize.size, batches = (20, 20), []
        for batch in loader:
            batches.append(batch)
            resize.size = (30, 10)
        return batches

    cached = DataLoader(dataset, 2, cache="1MB")
    for indices in ([0, 1, 2, 3], [3, 2, 1, 0]):
        dataset.samples = [dataset.samples[index] for index in indices]
        assert_same(load(cached), load(DataLoader(dataset, 2)))


def test_one_file_under_two_transforms(tmp_path):
    recipes = eval_recipe(v1), v1.Compose([v1.Resize((32, 32)), v1.ToTensor()])
    first, second = (ImageFolder(alike(tmp_path, 4), each) for each in recipes)
    assert assert_unchanged(first + second)[0] == [0, 8, 8]


def test_editing_a_batch_leaves_the_cache_alone(folder):
    dataset = ImageFolder(folder, v1.Compose([v1.CenterCrop(9), v1.PILToTensor()]))
    loader = DataLoader(dataset, 8, cache="1MB", memory_format=torch.channels_last)
    for _ in range(2):
        for images, _ in loader:
            images.zero_()
    assert_same(list(loader), list(DataLoader(dataset, 8)))


def test_close_frees_it_and_a_copy_or_another_size_starts_empty(folder):
    loader = DataLoader(ImageFolder(folder, eval_recipe(v1)), 8, num_workers=2, cache="1MB")
    list(loader), list(loader)
    assert re.search(r"cache +78.3KB, 24 hits", str(loader.stats()))  # one file is grey
    for twin in (copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        assert (twin.stats().cache_bytes, twin.cache) == (0, 10**6)
    loader.close()
    assert loader.stats().cache_bytes == 0
    list(loader), list(loader)
    assert loader.stats().cache_hits == 48
    for size, most in (("10KB", 10_000), (None, 0)):
        loader.cache = size
        list(loader)
        assert most // 2 <= loader.stats().cache_bytes <= most


def test_explain_names_a_size_that_holds_every_image(folder, tmp_path):
    dataset = ImageFolder(shutil.copytree(folder, tmp_path / "all"), train_recipe(v1))
    advice = r'cache="(\S+)" would hold every image, for about [\d.]+ times the speed'
    size = re.search(advice, DataLoader(dataset, 8).explain())[1]
    assert assert_unchanged(dataset, size)[0] == [0, 24, 24]
    for bound, line in ((size, r"24 hits so far in the latest epoch\n"), ("20KB", advice)):
        loader = DataLoader(dataset, 8, cache=bound)
        list(loader), list(loader)
        assert re.search(f"cache: .* of {bound} in use, .*{line}", loader.explain())
