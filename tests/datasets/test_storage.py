import copy
import os
import pickle
import shutil
import traceback
import uuid
from contextlib import closing

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1

from tests import s3
from tests.loaders import assert_same, forked_loader
from tests.pictures import eval_recipe, make_folder, train_recipe
from threadloader import DataLoader
from threadloader.datasets import ImageFolder
from threadloader.datasets.storage import Storage
from threadloader.tools.cli import main

URL = "s3://data/train"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    root = make_folder(tmp_path_factory.mktemp("train"))
    odd = "a b+é%20#[1]" + "*" * (os.name == "posix")
    shutil.copy(root / "class0/0000.jpg", root / f"class1/{odd}.jpg")
    return root


@pytest.fixture(scope="module")
def upload(s3_endpoint, local):
    def put(url):
        files = {f"{url}/{each.relative_to(local)}": each for each in local.glob("*/*")}
        s3.client(s3_endpoint).pipe({name: each.read_bytes() for name, each in files.items()})
        return url

    put(URL), put(f"{URL}2")
    return put


@pytest.fixture
def relay(s3_endpoint, upload):
    with closing(s3.Relay(s3_endpoint)) as relay:
        yield relay


def remote(relay, transform=None, url=URL, **options):
    return ImageFolder(url, transform, storage_options=s3.options(relay.endpoint, **options))


def relative(dataset):
    root = str(dataset.root).rstrip("/")
    samples = [(path.removeprefix(root), label) for path, label in dataset.samples]
    return dataset.classes, [(path.replace(os.sep, "/"), label) for path, label in samples]


@pytest.mark.parametrize(
    "options", [{"native": True}, {"native": True, "batch_size": None}, {"native": False}]
)
def test_a_bucket_gives_the_local_folders_batches_with_one_request_each(relay, local, options):
    def batches(dataset):
        return list(DataLoader(dataset, **{"batch_size": 7, **options}, num_workers=3, seed=0))

    dataset = pickle.loads(pickle.dumps(remote(relay, train_recipe(v1))))
    assert_same(batches(dataset), batches(ImageFolder(local, train_recipe(v1))))
    assert len(relay.requests) == 1 + len(dataset)


def test_torchs_forked_workers_can_read_it_after_ours(relay):
    dataset = remote(relay, eval_recipe(v1))
    assert_same(list(DataLoader(dataset, 9)), list(forked_loader(dataset, 9, num_workers=2)))


def test_listing_is_paged_and_takes_one_pass(s3_endpoint, relay):
    from aiobotocore.session import AioSession

    session = AioSession()
    session.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=20)
    )
    s3.client(s3_endpoint).pipe({f"data/many/{n % 10}/{n}.jpg": b"." for n in range(50)})
    s3.client(s3_endpoint).call_s3("put_object", Bucket="data", Key="many/7/")  # a folder's marker
    dataset = remote(relay, url="s3://data/many/", session=session)
    assert (len(dataset), len(dataset.classes), len(relay.requests)) == (50, 10, 3)


NAMES = st.sampled_from(["a", "a-b", "a.b", "B", ".cache", "._a", "__MACOSX"])
FILES = st.sampled_from(["1.jpg", "2.PNG", "._1.jpg", "x.txt"])


@settings(max_examples=40)
@given(st.lists(st.tuples(st.lists(NAMES, max_size=3), FILES), max_size=12))
def test_any_tree_is_listed_as_it_is_locally(tmp_path_factory, paths):
    root, url = tmp_path_factory.mktemp("tree"), f"memory://{uuid.uuid4().hex}"
    for path in ["c/0.jpg", *("/".join([*folders, name]) for folders, name in paths)]:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
        fsspec.filesystem("memory").pipe_file(f"{url}/{path}", b"")
    ours, expected = (ImageFolder(each, allow_empty=True) for each in (url, root))
    assert relative(ours) == relative(expected)


@pytest.mark.parametrize("url", ["zip://::{archive}", "file://{local}"])
def test_other_file_systems(local, tmp_path, url):
    url = url.format(archive=shutil.make_archive(tmp_path / "all", "zip", local), local=local)
    ours, expected = (ImageFolder(each, eval_recipe(v1)) for each in (url, local))
    assert_same(list(DataLoader(ours, 9, num_workers=2)), list(DataLoader(expected, 9)))


@pytest.mark.parametrize("native", [True, False])
def test_a_missing_object_is_named_or_skipped(s3_endpoint, upload, relay, native):
    dataset = remote(relay, train_recipe(v1), upload(f"s3://data/gap{native}"))
    options = {"batch_size": 25, "num_workers": 2, "seed": 0, "native": native}
    ((whole, _),) = DataLoader(dataset, **options)
    s3.client(s3_endpoint).rm_file(url := dataset.samples[3][0])
    with pytest.raises(FileNotFoundError, match=url):
        list(DataLoader(dataset, **options))
    ((images, _),) = loader = DataLoader(dataset, **options, on_error="skip")
    assert_same(images, whole[[row for row in range(25) if row != 3]])
    assert [each.path for each in loader.stats().skipped] == [url]


@pytest.mark.parametrize("url", ["s3://data/typo", "s3://no-bucket/train"])
def test_a_missing_folder_is_named(relay, url):
    with pytest.raises(FileNotFoundError, match=url):
        remote(relay, url=url)


@pytest.mark.parametrize("wrong", ["key", "secret"])
def test_a_refused_login_names_the_url_and_no_secret(relay, wrong):
    login = {wrong: uuid.uuid4().hex}
    with pytest.raises(PermissionError, match=URL) as caught:
        remote(relay, **login)
    text = "".join(traceback.format_exception(caught.value))
    assert login[wrong] not in text and s3.SECRET not in text


def test_secrets_that_a_back_end_repeats_are_removed():
    class Telling(fsspec.AbstractFileSystem):
        def ls(self, path, **_):
            raise OSError(f"no {path} for {self.storage_options}")

    fsspec.register_implementation("telling", Telling, clobber=True)
    first, second, third = (uuid.uuid4().hex for _ in range(3))
    storage = Storage(f"telling://me:{first}@host/a?sig={second}", {"more": {"token": third}})
    with pytest.raises(OSError, match="cannot list telling://me@host/a: .*no ") as caught:
        storage.paths()
    text = "".join(traceback.format_exception(caught.value)) + repr(storage)
    assert not any(secret in text for secret in (first, second, third))


def test_a_subfolder_that_cannot_be_listed_is_not_left_out():
    class Guarded(fsspec.AbstractFileSystem):
        def ls(self, path, **_):
            if path.endswith("b"):
                raise PermissionError(path)
            return [{"name": "top/b", "type": "directory"}]

    fsspec.register_implementation("guarded", Guarded, clobber=True)
    with pytest.raises(PermissionError, match="guarded://top: .*top/b"):
        ImageFolder("guarded://top", allow_empty=True)


def test_a_server_that_goes_away(relay):
    dataset = remote(relay, eval_recipe(v1), **s3.NO_RETRIES)
    raising = iter(DataLoader(dataset, 5))
    skipping = iter(loader := DataLoader(dataset, 5, on_error="skip"))
    next(raising), next(skipping)
    relay.close()
    with pytest.raises(OSError, match=f"cannot load {dataset.samples[5][0]}"):
        next(raising)
    assert list(skipping) == [] and len(loader.stats().skipped) == 20


def test_a_server_that_hangs_meets_the_timeout(relay):
    dataset = remote(relay, eval_recipe(v1), **s3.NO_RETRIES)
    relay.delay = 60
    with pytest.raises(RuntimeError, match=f"timed out(.|\n)*{dataset.samples[0][0]}"):
        list(DataLoader(dataset, 25, num_workers=1, timeout=1))


def test_storage_options_need_a_url(local):
    with pytest.raises(ValueError, match="storage_options"):
        ImageFolder(local, storage_options={"anon": True})


def test_check_takes_a_url(s3_endpoint, upload, monkeypatch, capsys):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options(s3_endpoint))
    s3.client(s3_endpoint).pipe_file(f"{upload('s3://data/checked')}/bad.jpg", b"no picture")
    assert main(["check", "s3://data/checked"]) == 1
    report = capsys.readouterr().out
    assert "s3://data/checked/bad.jpg: cannot identify" in report and "25 good, 1 bad" in report
    assert main(["check", "s3://data/typo"]) == 2
    assert "s3://data/typo" in capsys.readouterr().err


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_nested_options_are_kept_and_left_unchanged(relay, chain):
    inner = s3.options(relay.endpoint, config_kwargs={"user_agent_extra": "nested"})
    options = {"s3": inner | {"max_concurrency": 3}}
    before = copy.deepcopy(options)
    files, _ = Storage(chain + URL, options)._open()
    assert files.config_kwargs["user_agent_extra"] == "nested" and files.max_concurrency == 3
    assert files.config_kwargs["max_pool_connections"] > 10 and options == before


@pytest.mark.parametrize("has_folder", [False, True])
def test_simplecache_takes_one_request_a_file_and_none_later(relay, local, tmp_path, has_folder):
    options = {"s3": s3.options(relay.endpoint)}
    if has_folder:
        options["simplecache"] = {"cache_storage": str(tmp_path)}
    dataset = ImageFolder(f"simplecache::{URL}", eval_recipe(v1), storage_options=options)
    expected = list(DataLoader(ImageFolder(local, eval_recipe(v1)), 9))
    for workers in (3, 2, 0):
        assert_same(list(DataLoader(dataset, 9, num_workers=workers)), expected)
    assert len(relay.requests) == 1 + len(dataset)
    assert len(os.listdir(tmp_path)) == has_folder * len(dataset)
