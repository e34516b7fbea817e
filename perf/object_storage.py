"""Images a second from S3 with 1 and 32 workers, when each request takes 20 ms more.

It starts SeaweedFS (`weed` must be on the PATH) and a delaying relay, both on loopback. A real
bucket's server takes none of the loader's CPU time, so the relay answers a repeated request from
memory unless --pass-on is given. The row for local files shows what the cores can decode.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import warnings
from multiprocessing import get_context
from pathlib import Path

from tests import s3
from tests.pictures import train_recipe
from threadloader import DataLoader, transforms
from threadloader.datasets import ImageFolder
from threadloader.tools.bench.photos import write_photos
from threadloader.tools.bench.report import describe_machine, table

OBJECTS, BATCH_SIZE, ROUNDS, TARGET = 128, 8, 3, 20


def run_relay(endpoint: str, args: argparse.Namespace, pipe) -> None:
    pipe.send(s3.Relay(endpoint, args.delay / 1000, remembers=not args.pass_on).endpoint)
    pipe.recv()


def photos(folder: Path | None, scratch: Path) -> ImageFolder:
    if folder is None:
        (folder := scratch / "photos").mkdir()
        write_photos(folder, OBJECTS)
    dataset = ImageFolder(folder, train_recipe(transforms, 224))
    dataset.samples = dataset.samples[:OBJECTS]
    return dataset


def rate(dataset: ImageFolder, workers: int) -> tuple[float, float]:
    """Returns images a second over a whole epoch, and this process's CPU time for each."""
    indices = [each % len(dataset) for each in range(BATCH_SIZE * 12 * workers)]
    loader = DataLoader(dataset, BATCH_SIZE, sampler=indices, num_workers=workers, native=True)
    start, cpu = time.perf_counter(), time.process_time()
    count = sum(len(labels) for _, labels in loader)
    return count / (time.perf_counter() - start), (time.process_time() - cpu) / count


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.object_storage", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="(default: generated photos)")
    parser.add_argument("--delay", type=float, default=20, help="in ms (default: 20)")
    parser.add_argument("--pass-on", action="store_true", help="the server answers every request")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as folder, s3.seaweedfs(Path(folder)) as endpoint:
        local = photos(args.folder, Path(folder))
        files = [Path(path).read_bytes() for path, _ in local.samples]
        os.environ.update(s3.environment(endpoint))
        context = get_context("fork")
        ours, theirs = context.Pipe()
        # In a process of its own, so that it does not share the loader's GIL.
        context.Process(target=run_relay, args=(endpoint, args, theirs), daemon=True).start()
        (client := s3.client(endpoint)).mkdir("data")
        objects = {f"data/{at % 8}/{at}.jpg": each for at, each in enumerate(files)}
        client.pipe(objects)
        dataset = ImageFolder("s3://data", local.transform, storage_options=s3.options(ours.recv()))
        rate(dataset, 4)  # fills the relay's memory
        rounds = [(rate(dataset, 1), rate(dataset, 32), rate(local, 32)) for _ in range(ROUNDS)]
    rows = []
    names = "S3, 1 worker", "S3, 32 workers", "local files, 32 workers"
    for name, results in zip(names, zip(*rounds, strict=True), strict=True):
        speed, cpu = map(statistics.median, zip(*results, strict=True))
        rows.append([name, f"{speed:.0f}", f"{cpu * 1000:.2f} ms"])
    low, ratio, high = sorted(many[0] / one[0] for one, many, _ in rounds)
    print(table(["", "images/s", "CPU an image"], rows))
    size = statistics.mean(map(len, files)) / 1000
    print(f"\n{ratio:.1f} ({low:.1f}-{high:.1f}) times the rate, on files of {size:.0f} KB\n")
    print(describe_machine())
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
