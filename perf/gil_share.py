"""Measure, with py-spy, the share of one worker's time for which each route holds the GIL.

With a share s, the GIL is always taken once 1/s cores are loading.
"""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils.data import TensorDataset
from torchvision import transforms

from perf.arguments import image_run_parser
from perf.gil import Digits
from perf.own_dataset import Photos
from perf.recipes import augmented
from threadloader import DataLoader
from threadloader.bench.loaders import Repeat
from threadloader.bench.report import describe_machine, table
from threadloader.bench.workload import Workload, folder_or_generated

RATE, SECONDS = 1000, 10
LEAST_CORES = 64  # for the images route

DATASETS = {
    "images: crop, flip, normalise": lambda work: work.dataset(),
    "images with ColorJitter": lambda work: augmented(
        work, transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)
    ).dataset(),
    "images with RandAugment": lambda work: augmented(work, transforms.RandAugment()).dataset(),
    "arrays: TensorDataset": lambda work: TensorDataset(torch.rand(100_000, 32)),
    "python: photos with fuse": lambda work: Photos(work, fused=True),
    "python: photos with Pillow": Photos,
    "python: own MNIST class": lambda work: Digits(),
}


def gil_share(dataset, batch_size: int) -> float:
    """The training thread's work on the batches counts too."""
    loader = DataLoader(dataset, batch_size, sampler=Repeat(range(len(dataset))), num_workers=1)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    with tempfile.TemporaryDirectory() as folder:
        stacks = Path(folder, "stacks")
        options = f"--gil --idle --nonblocking -f raw -r {RATE} -d {SECONDS} -p {os.getpid()}"
        command = ["py-spy", "record", *options.split(), "-o", stacks]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
            while spy.poll() is None:
                next(batches)
            counts = re.search(r"Samples: (\d+) Errors: (\d+)", spy.stdout.read())
    if not counts:
        sys.exit("error: py-spy could not attach to this process; it may need root")
    # A read fails when Python code runs during it, so those count as holding the GIL.
    return (int(counts[1]) + int(counts[2])) / (RATE * SECONDS)


def main() -> int:
    args = image_run_parser("perf.gil_share", __doc__).parse_args()
    if not shutil.which("py-spy"):
        sys.exit("error: this needs py-spy: pip install py-spy")
    with folder_or_generated(args.folder) as folder:
        workload = Workload(folder, "train", 1, args.batch_size, "torchvision")
        shares = {
            name: gil_share(make(workload), args.batch_size) for name, make in DATASETS.items()
        }
    rows = [[name, f"{share:.1%}", f"{1 / share:.0f}"] for name, share in shares.items()]
    print(table(["route", "GIL held", "cores at the cap"], rows), describe_machine(), sep="\n\n")
    return 0 if next(iter(shares.values())) <= 1 / LEAST_CORES else 1


if __name__ == "__main__":
    sys.exit(main())
