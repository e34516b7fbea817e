"""Measure, with py-spy, for how long each pipeline holds the GIL per sample.

One process delivers at most the inverse of that, however many cores it has.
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
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torchvision import transforms

import threadloader
from perf.arguments import image_run_parser
from perf.gil import Digits
from perf.pillow_datasets import DATASETS as PIPELINES
from perf.recipes import augmented
from perf.targets import Scorecard
from threadloader.tools.bench.loaders import Repeat
from threadloader.tools.bench.workload import Workload, folder_or_generated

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
# The least ratio of torch's time for a sample to ours with the GIL.
LEAST_RATIOS = {"own_dataset": 70, "hugging_face": 45, "timm_training": 35}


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
    parser.add_argument("--seconds", type=int, default=4, help="of sampling, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not shutil.which("py-spy"):
        sys.exit("error: this needs py-spy: pip install py-spy")
    card = Scorecard("pipeline", "torch", "threadloader", "with the GIL")
    with folder_or_generated(args.folder) as folder, tempfile.TemporaryDirectory() as scratch:
        for name in args.only or DATASETS:
            run = partial(measure, name, folder, Path(scratch), args.batch_size, args.seconds)
            rounds = [run() for _ in range(args.rounds)]
            times = [f"{median(each):,.0f} µs" for each in zip(*rounds, strict=True)]
            card.add([name, *times], [each[0] / each[2] for each in rounds], LEAST_RATIOS.get(name))
    return card.finish()


if __name__ == "__main__":
    sys.exit(main())
