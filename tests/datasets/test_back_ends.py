"""One tree gives the same classes, labels and pixels from every back end."""

import os
import shutil
import stat
import tarfile
import zipfile
from unittest import mock

import fsspec
import pytest
from torchvision import transforms as v1

from tests.datasets import servers
from tests.loaders import assert_same, forked_loader, needs_posix
from tests.pictures import encode, picture
from threadloader import DataLoader
from threadloader.datasets import ImageFolder

pytestmark = needs_posix

CLASSES = ["a b", "a!", "a%20", "a&b's", "a~", "http", "httpd", "z", "é"]
FILES = ["1 1.jpg", "1!#?.jpg", "http.jpg", "é/2.jpg"]


def make_tree(top, loops=True):
    """`top/train` has odd names, and links to a class, to a file and to nothing."""
    paths = [f"train/{name}/{file}" for name in CLASSES[1:] for file in FILES[:1]]
    paths += [f"{folder}/{file}" for folder in ("train/a b", "elsewhere") for file in FILES]
    for number, path in enumerate(paths):
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_bytes(encode(picture(16, 16, number)))
    links = {"linked": "../elsewhere", "z/more": "../é", "z/2.jpg": "../../elsewhere/http.jpg"}
    links["z/notes.txt"] = "nowhere"
    for name, target in (links | ({"z/up": "..", "top": ".."} if loops else {})).items():
        (top / "train" / name).symlink_to(target)
    return top


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    return make_tree(tmp_path_factory.mktemp("tree"))


def batches(dataset, kind=DataLoader, **options):
    dataset.transform = v1.PILToTensor()
    return list(kind(dataset, 4, num_workers=2, **options))


def assert_as_on_disk(dataset, top):
    local = ImageFolder(top / "train")
    assert local.classes == sorted([*CLASSES, "linked"])
    assert (dataset.classes, dataset.targets) == (local.classes, local.targets)
    assert_same(batches(dataset), batches(local))


@pytest.mark.parametrize("style", [None, "dotted", "absolute"])
@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_http(tmp_path, style, chain):
    top = make_tree(tmp_path / "my data", loops=False)
    with servers.http(tmp_path, style) as server:
        assert_as_on_disk(dataset := ImageFolder(f"{chain}{server}/my%20data/train"), top)
        with fsspec.open(dataset.samples[1][0].removeprefix(chain), expand=False) as file:
            assert file.read() == (top / "train/a b" / FILES[1]).read_bytes()


def test_links_that_loop_over_http_are_refused(top):
    with servers.http(top) as server, pytest.raises(OSError, match="links that loop"):
        ImageFolder(f"{server}/train")


def test_sftp(top):
    with servers.sftp() as (server, options):
        assert_as_on_disk(ImageFolder(f"{server}{top}/train", storage_options=options), top)


def test_a_cache_of_local_files(top):
    assert_as_on_disk(ImageFolder(f"simplecache::file://{top}/train"), top)


def pack(top, path):
    """Returns the URL of an archive of the folder, with its links as links."""
    if path.suffix != ".zip":
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            archive.add(top, ".")
        return f"tar://train::{path}"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for folder, folders, files in os.walk(top):
            for each in (os.path.join(folder, name) for name in folders + files):
                if os.path.islink(each):
                    link = zipfile.ZipInfo(os.path.relpath(each, top))
                    link.external_attr = stat.S_IFLNK << 16
                    archive.writestr(link, os.readlink(each))
                else:
                    archive.write(each, os.path.relpath(each, top))
    return f"zip://train::{path}"


@pytest.mark.parametrize("name", ["all.zip", "all.tar", "all.tar.gz"])
def test_an_archive_is_indexed_once(top, tmp_path, name):
    url, kind = pack(top, tmp_path / name), zipfile.ZipFile if "zip" in name else tarfile.TarFile
    with mock.patch.object(kind, "__init__", autospec=True, side_effect=kind.__init__) as opened:
        assert_as_on_disk(dataset := ImageFolder(url), top)
        assert_same(batches(dataset, native=False), batches(dataset))
    assert opened.call_count == 1
    assert_same(batches(dataset, forked_loader), batches(dataset))


@pytest.mark.parametrize("name", ["all.zip", "all.tar"])
def test_an_archive_behind_sftp(top, tmp_path, name):
    with servers.sftp() as (server, options):
        url = pack(top, tmp_path / name).replace("::", f"::{server}")
        assert_as_on_disk(ImageFolder(url, storage_options={"sftp": options}), top)


def test_an_archive_that_is_replaced_is_indexed_again(top, tmp_path):
    batches(dataset := ImageFolder(pack(top, tmp_path / "all.tar")))
    changed = shutil.copytree(top, tmp_path / "changed", symlinks=True)
    (changed / "a first file").write_bytes(bytes(20_000))
    pack(changed, tmp_path / "all.tar")
    assert_as_on_disk(dataset, top)


def test_a_class_that_an_archive_only_links_to_is_refused(top, tmp_path):
    url = pack(top / "train", tmp_path / "all.tar").replace("//train", "//")
    with pytest.raises(OSError, match="link (linked|top) cannot be followed"):
        ImageFolder(url)
