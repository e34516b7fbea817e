"""List a million files with ImageFolder, beside torchvision's: seconds and memory."""

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import psutil
from tqdm import trange

from threadloader.tools.bench.report import megabytes, table

LIBRARIES = ("torchvision", "threadloader")
CLASSES = 1000


def make_tree(root: Path, files: int) -> None:
    """Names like ImageNet's. Listing opens no file, so they are links to one empty file a class."""
    for label in trange(CLASSES, desc="making files", disable=None, leave=False):
        folder = root / f"n{label:08}"
        folder.mkdir(parents=True)
        first, *others = (f"{folder}/{folder.name}_{n}.JPEG" for n in range(files // CLASSES))
        Path(first).touch()
        for path in others:
            os.link(first, path)


def measure(library: str, root: Path) -> tuple[float, int, int]:
    """Seconds, bytes by which this process grew, and files found."""
    kind = import_module(f"{library}.datasets").ImageFolder
    gc.collect()
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    dataset = kind(root)
    return time.perf_counter() - start, psutil.Process().memory_info().rss - before, len(dataset)


def compare(root: Path, rounds: int) -> bool:
    runs: dict[str, list[tuple[float, int, int]]] = {library: [] for library in LIBRARIES}
    # A fresh process each time, so that no run reuses the memory of another.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for library in LIBRARIES * rounds:
            runs[library].append(pool.submit(measure, library, root).result())
    theirs, ours = medians = [
        [statistics.median_low(column) for column in zip(*runs[library], strict=True)]
        for library in LIBRARIES
    ]
    rows = [
        [library, f"{files:,}", f"{seconds:.2f}", megabytes(memory)]
        for library, (seconds, memory, files) in zip(LIBRARIES, medians, strict=True)
    ]
    print(table(["ImageFolder", "files", "seconds", "memory"], rows))
    speed, share = theirs[0] / ours[0], ours[1] / max(theirs[1], 1)
    print(f"\n{speed:.1f} times as fast (must be above 1), in {share:.0%} of the memory (33%).")
    return speed > 1 and share <= 1 / 3


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.listing", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="(default: generated empty files)")
    parser.add_argument("--files", type=int, default=1_000_000, help="how many to generate")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.files < CLASSES or args.rounds < 1:
        parser.error(f"--files must be at least {CLASSES} and --rounds at least 1")
    with tempfile.TemporaryDirectory() as temporary:
        if not args.folder:
            make_tree(Path(temporary, "train"), args.files)
        return 0 if compare(args.folder or Path(temporary, "train"), args.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
