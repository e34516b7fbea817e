"""Time 1 and 32 workers on storage that takes 20 ms to open a file. Needs Linux and gcc.

The delay is a preloaded library, so the kernel and Python meet it alike.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
from PIL import Image

from perf.targets import Scorecard
from threadloader import DataLoader, datasets, transforms
from threadloader.tools.bench.loaders import Repeat
from threadloader.tools.bench.rounds import alternate, ratios

BATCH_SIZE = 16
DELAY = r"""
#define _GNU_SOURCE
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int open(const char *path, int flags, int mode)
{
    if (strstr(path, ".slow.jpg"))
        usleep(20000);
    return syscall(SYS_openat, -100 /* AT_FDCWD */, path, flags, mode);
}

int open64(const char *, int, int) __attribute__((alias("open")));
"""


@contextmanager
def delayed_opens() -> Iterator[None]:
    """Processes that start meanwhile wait 20 ms to open a file whose name has ".slow.jpg"."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/delay.so"
        build = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(build, input=DELAY, text=True, check=True)
        with patch.dict(os.environ, LD_PRELOAD=library):
            yield


def samples_per_second(dataset, workers: int, native: bool) -> float:
    """From the start, over whole rounds of one batch per worker."""
    count = 5 * workers
    sampler = Repeat(range(len(dataset)))
    loader = DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=workers, native=native)
    with closing(loader):
        start = time.perf_counter()
        batches = iter(loader)
        list(itertools.islice(batches, count))
        return count * BATCH_SIZE / (time.perf_counter() - start)


def measure(folder: str) -> int:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    cropped = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
    card = Scorecard("route", "1 worker", "32 workers")
    for name, recipe, native, least in (
        ("images: random crop", cropped, True, 25),
        ("python: decode with Pillow", np.array, False, 25),
        # So many tiny torch calls that the GIL, and not the storage, sets the limit.
        ("python: the same, then a random crop", cropped, False, None),
    ):
        dataset = datasets.ImageFolder(folder, recipe)
        runs = {str(n): partial(samples_per_second, dataset, n, native) for n in (1, 32)}
        one, many = alternate(runs, 5).values()
        cells = [name, *(f"{median(each):,.0f}/s" for each in (one, many))]
        card.add(cells, ratios(many, one), least)
    return card.finish()


def main() -> int:
    if sys.argv[1:]:
        return measure(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "class").mkdir()
        for index in range(50):  # small, so that two cores are not the limit
            Image.effect_noise((64, 64), 40).convert("RGB").save(f"{folder}/class/{index}.slow.jpg")
        with delayed_opens():
            return subprocess.run([sys.executable, "-m", "perf.latency", folder]).returncode


if __name__ == "__main__":
    sys.exit(main())
