"""A stress test for each library that is listed as thread-safe."""

import functools
import http.server
import importlib
import io
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from tests import s3
from tests.loaders import Samples, assert_same
from threadloader import DataLoader
from threadloader.isolation.libraries import THREAD_SAFE

pytestmark = pytest.mark.filterwarnings("error:Workers take turns", "ignore:This DataLoader will")

COUNT = 48


def pixels(index):
    return np.random.default_rng(index).integers(0, 256, (48, 64, 3), np.uint8)


def text(index):
    return " ".join(f"w{index * number % 17}" for number in range(60))


def sub(library, name):
    return importlib.import_module(f"{library.__name__}.{name}")


def encoded(index, kind="JPEG"):
    Image.fromarray(pixels(index)).save(file := io.BytesIO(), kind)
    return file.getvalue()


# A function for each library takes it and a folder, and returns a function of a sample's index.


def numpy(np, _):
    return lambda i: np.linalg.svd(np.fft.fft2(pixels(i)[..., 0]).real)[1].round(3)


def torch(torch, _):
    return lambda i: torch.from_numpy(pixels(i)).float().cumsum(0).sort(1).values


def torchvision(vision, _):
    import torch

    return lambda i: vision.io.decode_image(torch.tensor(list(encoded(i)), dtype=torch.uint8))


def PIL(_, __):
    return lambda i: np.array(Image.open(io.BytesIO(encoded(i, "PNG"))).rotate(i))


def cv2(cv2, _):
    return lambda i: cv2.blur(cv2.imdecode(np.frombuffer(encoded(i), np.uint8), 1), (3, 3))


def scipy(scipy, _):
    images, signals = sub(scipy, "ndimage"), sub(scipy, "signal")
    return lambda i: signals.resample_poly(images.rotate(pixels(i), i).ravel() / 2, 2, 3)


def sklearn(sklearn, _):
    scaler = sub(sklearn, "preprocessing").StandardScaler().fit(pixels(0)[0])
    tree = sub(sklearn, "neighbors").KDTree(pixels(0)[0])
    return lambda i: tree.query(scaler.transform(pixels(i)[0]))[1]


def skimage(skimage, _):
    warp, measure = sub(skimage, "transform"), sub(skimage, "measure")
    return lambda i: measure.label(warp.rotate(pixels(i)[..., 0], i) > 0.5)


def pandas(pandas, _):
    frame = pandas.DataFrame({"a": range(COUNT), "b": list(map(text, range(COUNT)))})
    frame["c"] = pandas.date_range("2020", periods=COUNT, tz="UTC")
    return lambda i: (str(frame.iloc[i].tolist()), int(frame.groupby(frame.a % 3).a.sum()[i % 3]))


def pyarrow(arrow, folder):
    parquet, table = sub(arrow, "parquet"), arrow.table({"a": list(map(text, range(COUNT)))})
    parquet.write_table(table, folder / "rows")
    return lambda i: (parquet.read_table(folder / "rows")["a"][i].as_py(), table["a"][i].as_py())


def h5py(h5py, folder):
    with h5py.File(folder / "rows", "w") as file:
        file.create_dataset("a", data=list(map(pixels, range(COUNT))), compression="gzip")
    rows = h5py.File(folder / "rows")["a"]
    return lambda i: rows[i]


def lmdb(lmdb, folder):
    store = lmdb.open(str(folder))
    with store.begin(write=True) as writing:
        for index in range(COUNT):
            writing.put(bytes([index]), encoded(index))
    reading = store.begin()
    return lambda i: (store.begin().get(bytes([i])), reading.get(bytes([i])))


def av(av, folder):
    with av.open(folder / "clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 10, width=64, height=48)
        for index in range(4):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels(index), "rgb24")))
        file.mux(stream.encode())

    def load(index):
        with av.open(folder / "clip.mp4") as file:
            return list(file.decode(video=0))[index % 4].to_ndarray(format="rgb24")

    return load


def soundfile(sound, folder):
    sound.write(folder / "a.flac", pixels(0).ravel() / 256, 8000)
    return lambda i: sound.read(folder / "a.flac", start=i)[0]


def pycocotools(tools, _):
    mask = sub(tools, "mask")
    return lambda i: mask.decode(mask.frPyObjects([[0, 0, i, 9, 9, 40]], 48, 64))


def safetensors(tensors, folder):
    sub(tensors, "numpy").save_file({str(i): pixels(i) for i in range(COUNT)}, folder / "a")
    return lambda i: tensors.safe_open(folder / "a", "np").get_tensor(str(i))


def tokenizers(tokenizers, _):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(map(text, range(9)), show_progress=False)
    return lambda i: tokenizer.enable_truncation(i + 1) or tokenizer.encode(text(i)).ids


def sentencepiece(pieces, _):
    options = {"model_writer": (model := io.BytesIO()), "vocab_size": 15, "minloglevel": 2}
    pieces.SentencePieceTrainer.train(sentence_iterator=map(text, range(9)), **options)
    processor = pieces.SentencePieceProcessor(model_proto=model.getvalue())
    return lambda i: processor.encode(text(i))


def transformers(transformers, _):
    processor = transformers.CLIPImageProcessor(size=32, crop_size=32)
    return lambda i: processor(Image.fromarray(pixels(i)), return_tensors="pt").pixel_values


def datasets(datasets, _):
    rows = datasets.Dataset.from_dict({"a": list(map(text, range(COUNT)))}).shuffle(0)
    return lambda i: rows[i]["a"]


def timm(timm, _):
    transform = sub(timm, "data").create_transform(32)
    return lambda i: transform(Image.fromarray(pixels(i)))


def albumentations(album, _):
    steps = album.Compose([album.Affine(rotate=(0, 90)), album.ColorJitter(), album.Normalize()])
    return lambda i: steps.set_random_seed(i) or steps(image=pixels(i))["image"]


def torch_geometric(geometric, _):
    import torch

    def load(index):
        graph = geometric.data.Data(edge_index=torch.from_numpy(pixels(index)[:2, :, 0]).long())
        return geometric.transforms.ToUndirected()(graph.update({"num_nodes": 256})).edge_index

    return load


def pydantic(pydantic, _):
    model = pydantic.create_model("Row", words=(list[str], ...))
    return lambda i: model(words=text(i).split()).model_dump_json()


def regex(regex, _):
    pattern = regex.compile(r"\p{L}1\d?")
    return lambda i: pattern.findall(text(i), concurrent=True)


def yaml(yaml, _):
    return lambda i: yaml.load(yaml.dump(text(i).split()), getattr(yaml, "CLoader", yaml.Loader))


def orjson(orjson, _):
    return lambda i: orjson.loads(orjson.dumps(text(i).split()))


def msgpack(msgpack, _):
    return lambda i: msgpack.unpackb(msgpack.packb(text(i).split()))


def zstandard(zstd, _):
    return lambda i: zstd.decompress(zstd.compress(encoded(i)))


def xxhash(xxhash, _):
    return lambda i: xxhash.xxh64(encoded(i)).hexdigest()


def psutil(psutil, _):
    return lambda _: (psutil.Process().name(), psutil.virtual_memory().total)


def threadpoolctl(control, _):
    return lambda _: sorted(each["prefix"] for each in control.threadpool_info())


def tqdm(tqdm, _):
    return lambda i: sum(tqdm.tqdm(range(i), file=io.StringIO()))


def filelock(filelock, folder):
    def load(index):
        with filelock.FileLock(folder / "lock").acquire(poll_interval=0.001):
            (folder / "a").write_text(text(index))
            return (folder / "a").read_text()

    return load


# The clients of storage take the address of a server in place of a folder.


def fsspec(fsspec, url):
    pytest.importorskip("aiohttp")
    return lambda i: fsspec.filesystem("http").cat(f"{url}/b/{i}")


def s3fs(s3fs, url):
    files = s3fs.S3FileSystem(anon=True, endpoint_url=url)
    return lambda i: files.cat_file(f"b/{i}")


def botocore(botocore, url):
    config = sub(botocore, "config").Config(signature_version=botocore.UNSIGNED)
    session = sub(botocore, "session").Session()
    client = session.create_client("s3", "us-east-1", endpoint_url=url, config=config)
    return lambda i: client.get_object(Bucket="b", Key=str(i))["Body"].read()


def google(_, url):
    storage = pytest.importorskip("google.cloud.storage")
    nobody = importlib.import_module("google.auth.credentials").AnonymousCredentials()
    bucket = storage.Client("none", nobody, client_options={"api_endpoint": url}).bucket("b")
    return lambda i: bucket.blob(str(i)).download_as_bytes(checksum=None)


def azure(_, url):
    blobs = pytest.importorskip("azure.storage.blob").ContainerClient(f"{url}/account", "b")
    return lambda i: blobs.download_blob(str(i)).readall()


def requests(requests, url):
    session = requests.Session()
    return lambda i: session.get(f"{url}/b/{i}").content


def aiohttp(aiohttp, url):
    import asyncio

    async def get(index):
        async with aiohttp.request("GET", f"{url}/b/{index}") as response:
            return await response.read()

    return lambda i: asyncio.run(get(i))


def httpx(httpx, url):
    client = httpx.Client()
    return lambda i: client.get(f"{url}/b/{i}").content


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        # Google's client asks about the bucket on a thread, whose retries would draw from `random`.
        if not name.isdigit():
            return self.send_error(403)
        body = text(int(name)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Range", f"bytes 0-{len(body) - 1}/{len(body)}")
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def url(monkeypatch):
    kind = type("Server", (http.server.ThreadingHTTPServer,), {"request_queue_size": 64})
    with kind(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in s3.environment(address).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=functools.partial(server.serve_forever, 0.01)).start()
        yield address
        server.shutdown()


@pytest.mark.parametrize("name", [row[0] for row in THREAD_SAFE])
def test_eight_workers_that_switch_often_give_what_one_thread_does(name, tmp_path, request):
    prepare, library = globals()[name], pytest.importorskip(name)
    is_client = "url" in prepare.__code__.co_varnames[:2]
    load = prepare(library, request.getfixturevalue("url") if is_client else tmp_path)
    dataset = Samples(COUNT, lambda _, index: [load(index)])
    expected, before = [dataset[index] for index in range(COUNT)], sys.getswitchinterval()
    loader = DataLoader(dataset, None, num_workers=8, collate_fn=list)
    loader._epoch_control.history.pacer_for = lambda *_: None
    sys.setswitchinterval(1e-5)
    try:
        assert_same(list(loader), expected)
    finally:
        sys.setswitchinterval(before)
