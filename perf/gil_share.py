"""Measure, with py-spy, for how long each pipeline holds the GIL per sample.

One process delivers at most the inverse of that, however many cores it has. torch's processes
would overtake it on as many cores as they need for that rate, if they scaled perfectly.
"""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torchvision import transforms

import threadloader
from perf.arguments import image_run_parser
from perf.gil import Digits
from perf.pillow_datasets import DATASETS as PIPELINES
from perf.recipes import augmented
from threadloader.bench.loaders import Repeat
from threadloader.bench.report import describe_machine, table
from threadloader.bench.workload import Workload, folder_or_generated

RATE = 1000


def whole_batches(*steps):
    def make(folder, scratch):
        workload = Workload(folder, "train", 1, 1, "torchvision")
        return (augmented(workload, *steps) if steps else workload).dataset()

    return make


DATASETS = {
    **{make.__name__: make for make in PIPELINES},
    "ImageFolder": whole_batches(),
    "ColorJitter": whole_batches(transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)),
    "RandAugment": whole_batches(transforms.RandAugment()),
    "own_mnist": lambda folder, scratch: Digits(12_000),
}
MOST_MICROSECONDS = {
    **dict.fromkeys(["own_dataset", "folder_subclass", "hugging_face"], 200),
    **{"timm_training": 400, "ColorJitter": 100, "RandAugment": 100},
}


def start(kind, dataset, batch_size: int):
    """Batches without end from one worker, which is warm."""
    options = {"num_workers": 1, "collate_fn": getattr(dataset, "collate_fn", None)}
    if hasattr(dataset, "__len__"):
        batches = iter(kind(dataset, batch_size, sampler=Repeat(range(len(dataset))), **options))
    else:
        batches = iter(kind(dataset.compose().repeat(), batch_size, **options))
    list(itertools.islice(batches, 3))
    return batches


def seconds_per_batch(batches, goes_on: Callable[[], bool]) -> float:
    began, count = time.perf_counter(), 0
    while goes_on():
        next(batches)
        count += 1
    return (time.perf_counter() - began) / count


def gil_share(batches, seconds: int, stacks: Path) -> tuple[float, float]:
    """The share of the time for which any thread holds the GIL, and the seconds per batch."""
    options = f"--gil --idle --nonblocking -f raw -r {RATE} -d {seconds} -p {os.getpid()}"
    command = ["py-spy", "record", *options.split(), "-o", stacks]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
        each = seconds_per_batch(batches, lambda: spy.poll() is None)
        counts = re.search(r"Samples: (\d+) Errors: (\d+)", spy.stdout.read())
    if not counts:
        sys.exit("error: py-spy could not attach to this process; it may need root")
    # A read fails when Python code runs during it, so those count as holding the GIL.
    return (int(counts[1]) + int(counts[2])) / (RATE * seconds), each


def measure(name: str, folder: Path, scratch: Path, batch_size: int, seconds: int) -> list[float]:
    """Microseconds per sample: on torch's worker, on ours, and with the GIL."""
    dataset = DATASETS[name](folder, scratch)
    batches, end = (
        start(torch.utils.data.DataLoader, dataset, batch_size),
        time.time() + seconds / 2,
    )
    theirs = seconds_per_batch(batches, lambda: time.time() < end)
    batches = start(threadloader.DataLoader, dataset, batch_size)
    share, ours = gil_share(batches, seconds, scratch / "stacks")
    return [each * 1e6 / batch_size for each in (theirs, ours, share * ours)]


def main() -> int:
    parser = image_run_parser("perf.gil_share", __doc__)
    parser.add_argument("--only", action="append", choices=DATASETS)
    parser.add_argument("--seconds", type=int, default=10, help="of sampling, for each pipeline")
    args = parser.parse_args()
    if not shutil.which("py-spy"):
        sys.exit("error: this needs py-spy: pip install py-spy")
    rows = []
    with folder_or_generated(args.folder) as folder, tempfile.TemporaryDirectory() as scratch:
        for name in args.only or DATASETS:
            theirs, ours, gil = measure(name, folder, Path(scratch), args.batch_size, args.seconds)
            most = MOST_MICROSECONDS.get(name)
            mark = f"at most {most}" + ": MISSED" * (gil > most) if most else ""
            times = [f"{each:,.0f} µs" for each in (theirs, ours, gil)]
            rows.append([name, *times, mark, f"{theirs / gil:.0f}"])
    header = ["pipeline", "torch", "threadloader", "with the GIL", "required", "cores (computed)"]
    print(table(header, rows), describe_machine(), sep="\n\n")
    return any("MISSED" in row[4] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
