import functools
import http.server
import os
import threading
import uuid
from contextlib import closing

import fsspec
import pytest
from torchvision import transforms as v1

from tests import s3
from tests.loaders import assert_same
from tests.pictures import encode, eval_recipe, make_folder, picture
from threadloader import DataLoader
from threadloader.datasets import ImageFolder


@pytest.fixture
def local(tmp_path):
    return make_folder(tmp_path / "train", 9)


def upload(files, local, url):
    files.pipe({f"{url}/{p.parent.name}/{p.name}": p.read_bytes() for p in local.glob("*/*")})


def replace_one(local):
    """By a file of the same size."""
    path = local / "class0/0000.jpg"
    data = encode(picture(24, 24, 99))
    path.write_bytes(data.ljust(path.stat().st_size, b"\0"))
    os.utime(path, (1e9, 1e9))
    return path


def assert_as_local(loader, local):
    expected = DataLoader(ImageFolder(local, loader.dataset.transform), loader.batch_size)
    assert_same(list(loader), list(expected))


@pytest.mark.parametrize("kind", [ImageFolder, type("Sub", (ImageFolder,), {})])
@pytest.mark.parametrize("batch_size", [4, None])
def test_only_a_replaced_object_is_downloaded_again(s3_endpoint, local, kind, batch_size):
    url, files = f"s3://data/{uuid.uuid4().hex}", s3.client(s3_endpoint)
    upload(files, local, url)
    with closing(s3.Relay(s3_endpoint)) as relay:
        dataset = kind(url, eval_recipe(v1), storage_options=s3.options(relay.endpoint))
        loader = DataLoader(dataset, batch_size, num_workers=2, cache="5MB")
        for epoch, downloads in enumerate([9, 0, 1, 0]):
            if epoch == 2:
                files.pipe(f"{url}/class0/0000.jpg", replace_one(local).read_bytes())
            relay.requests.clear()
            assert_as_local(loader, local)
            listings = sum("list-type" in request for request in relay.requests)
            assert (listings, len(relay.requests) - listings) == (3, downloads), relay.requests
    assert loader.stats().cache_hits == 9 + 8 + 9


def test_a_deleted_object_is_named_or_skipped(local):
    url, files = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    upload(files, local, url)
    loader = DataLoader(ImageFolder(url, eval_recipe(v1)), 9, cache="5MB")
    assert 'cache="' in loader.explain()
    list(loader), files.rm(gone := loader.dataset.samples[2][0])
    with pytest.raises(FileNotFoundError, match=gone):
        list(loader)
    loader.on_error = "skip"
    ((images, _),) = loader
    assert len(images) == loader.stats().cache_hits == 8


@pytest.mark.parametrize("gives_times", [True, False])
def test_a_web_server_is_asked_about_each_file(local, monkeypatch, gives_times):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append((self.command, self.path))

        def send_header(self, name, value):
            if gives_times or name != "Last-Modified":
                super().send_header(name, value)

    handler = functools.partial(Handler, directory=local.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        dataset = ImageFolder(f"http://127.0.0.1:{server.server_port}/train/", eval_recipe(v1))
        loader = DataLoader(dataset, 4, num_workers=2, cache="5MB")
        list(loader), replace_one(local), requests.clear()
        assert_as_local(loader, local)
        server.shutdown()
    files = [path for command, path in requests if command == "GET" and "." in path]
    assert "/train/class0/0000.jpg" in files and len(files) == (1 if gives_times else 9)
    assert loader.stats().cache_hits == 8
