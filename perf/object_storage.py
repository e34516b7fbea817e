"""Images a second from S3 with 1 and 32 workers, when each request takes 20 ms more.

It starts SeaweedFS (`weed` must be on the PATH) and a delaying relay, both on loopback. A real
bucket's server takes none of the loader's CPU time, so the relay answers a repeated request from
memory unless --pass-on is given.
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
from threadloader.bench.photos import write_photos
from threadloader.bench.report import describe_machine, table
from threadloader.datasets import ImageFolder

OBJECTS, BATCH_SIZE, ROUNDS, TARGET = 128, 8, 3, 20


def run_relay(endpoint: str, args: argparse.Namespace, pipe) -> None:
    pipe.send(s3.Relay(endpoint, args.delay / 1000, remembers=not args.pass_on).endpoint)
    pipe.recv()


def photos(folder: Path | None) -> list[bytes]:
    with tempfile.TemporaryDirectory() as generated:
        if folder is None:
            write_photos(folder := Path(generated), OBJECTS)
        return [Path(path).read_bytes() for path, _ in ImageFolder(folder).samples[:OBJECTS]]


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
    files = photos(args.folder)
    with tempfile.TemporaryDirectory() as folder, s3.seaweedfs(Path(folder)) as endpoint:
        os.environ.update(s3.environment(endpoint))
        context = get_context("fork")
        ours, theirs = context.Pipe()
        # In a process of its own, so that it does not share the loader's GIL.
        context.Process(target=run_relay, args=(endpoint, args, theirs), daemon=True).start()
        s3.make_bucket(endpoint, "data")
        objects = {f"data/{at % 8}/{at}.jpg": each for at, each in enumerate(files)}
        s3.client(endpoint).pipe(objects, batch_size=8)
        recipe, options = train_recipe(transforms, 224), s3.options(ours.recv())
        dataset = ImageFolder("s3://data", recipe, storage_options=options)
        rate(dataset, 4)  # fills the relay's memory
        rounds = [(rate(dataset, 1), rate(dataset, 32)) for _ in range(ROUNDS)]
    rows = []
    for workers, results in zip((1, 32), zip(*rounds, strict=True), strict=True):
        speed, cpu = map(statistics.median, zip(*results, strict=True))
        rows.append([str(workers), f"{speed:.0f}", f"{cpu * 1000:.2f} ms"])
    low, ratio, high = sorted(many[0] / one[0] for one, many in rounds)
    print(table(["workers", "images/s", "CPU an image"], rows))
    size = statistics.mean(map(len, files)) / 1000
    print(f"\n{ratio:.1f} ({low:.1f}-{high:.1f}) times the rate, on files of {size:.0f} KB\n")
    print(describe_machine())
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
