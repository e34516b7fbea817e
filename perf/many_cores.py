"""Train beside torch's loader on an emulated host with 12 cores and a GPU.

All that needs the GIL really runs: the loader, the dataset's Python and a step of 400 launches.
The rest is slept. Our workers load thumbnails and sleep for what a photo takes beyond that,
torch's sleep for a whole sample, and the step sleeps until an imagined GPU has caught up.
"""

import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import threadloader
from perf.arguments import image_run_parser
from perf.other_datasets import image_processor
from perf.pillow_datasets import own_dataset, timm_training, two_views
from perf.targets import Scorecard
from threadloader.tools.bench.loaders import Repeat
from threadloader.tools.bench.rounds import alternate, ratios
from threadloader.tools.bench.workload import folder_or_generated

WORKERS, LAUNCHES, FORWARD_SHARE = 12, 400, 1 / 3
THUMBNAIL, THUMBNAIL_SIDE = (32, 24), 16
# With the least ratio for a GPU that could take three times what torch's workers give it.
DATASETS = {own_dataset: 2, timm_training: 1.4, two_views: 2, image_processor: 2}
LEAST_BESIDE_A_BUSY_GPU = 0.97


class Slowed:
    """A dataset whose samples each take so many seconds longer, without the GIL."""

    def __init__(self, dataset, seconds):
        self.dataset, self.seconds = dataset, seconds

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        sample = self.dataset[index]
        time.sleep(self.seconds)
        return sample


def shrink(folder: Path, into: Path) -> Path:
    for number, (path, label) in enumerate(ImageFolder(folder).samples):
        (into / str(label)).mkdir(exist_ok=True)
        Image.open(path).convert("RGB").resize(THUMBNAIL).save(into / str(label) / f"{number}.jpg")
    return into


def endless(kind, dataset, batch_size: int, workers: int):
    return iter(kind(dataset, batch_size, sampler=Repeat(range(len(dataset))), num_workers=workers))


def cpu_seconds(kind, dataset, workers: int) -> float:
    """For one sample."""
    batches = endless(kind, dataset, 16, workers)
    list(islice(batches, 3))
    start, count = time.process_time(), 0
    while time.process_time() - start < 0.7:
        next(batches)
        count += 16
    return (time.process_time() - start) / count


def samples_a_second(kind, dataset, gpu_rate: float, batch_size: int, seconds: float) -> float:
    batches, step_seconds = endless(kind, dataset, batch_size, WORKERS), batch_size / gpu_rate
    module, values = torch.nn.ReLU(), torch.ones(8)

    def train_a_round():
        for _ in islice(batches, WORKERS):
            gpu_is_free_at = 0.0
            for _ in range(LAUNCHES):
                module(values)
                gpu_is_free_at = max(gpu_is_free_at, time.perf_counter())
                gpu_is_free_at += step_seconds * FORWARD_SHARE / LAUNCHES
            gpu_is_free_at += step_seconds * (1 - FORWARD_SHARE)
            time.sleep(max(gpu_is_free_at - time.perf_counter(), 0))

    train_a_round(), train_a_round()  # on what was prefetched
    start, rounds = time.perf_counter(), 0
    while not rounds or time.perf_counter() - start < seconds:
        train_a_round()
        rounds += 1
    return rounds * WORKERS * batch_size / (time.perf_counter() - start)


def main() -> int:
    parser = image_run_parser("perf.many_cores", __doc__)
    parser.add_argument("--only", action="append", choices=[make.__name__ for make in DATASETS])
    parser.add_argument("--seconds", type=float, default=2, help="of one timing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.set_defaults(batch_size=128)
    args, card = parser.parse_args(), Scorecard("dataset", "GPU", "torch", "threadloader")
    theirs, ours = torch.utils.data.DataLoader, threadloader.DataLoader
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    with folder_or_generated(args.folder) as folder, tempfile.TemporaryDirectory() as scratch:
        thumbnails = shrink(folder, Path(scratch))
        for make in DATASETS:
            if args.only and make.__name__ not in args.only:
                continue
            full, small = make(folder, None), make(thumbnails, None, THUMBNAIL_SIDE)
            on_torch = cpu_seconds(theirs, full, 0)
            in_kernel = cpu_seconds(ours, full, 1) - cpu_seconds(ours, small, 1)
            sides = {theirs: Slowed([0] * 999, on_torch), ours: Slowed(small, in_kernel)}
            for demand in (0.5, 1, 3):
                how = demand * WORKERS / on_torch, args.batch_size, args.seconds
                runs = {kind: partial(samples_a_second, kind, sides[kind], *how) for kind in sides}
                rates = [*alternate(runs, args.rounds).values()]
                cells = [
                    make.__name__,
                    f"x{demand:g}",
                    *(f"{median(each):,.0f}/s" for each in rates),
                ]
                least = DATASETS[make] if demand > 1 else LEAST_BESIDE_A_BUSY_GPU
                card.add(cells, ratios(*rates[::-1]), least)
    return card.finish()


if __name__ == "__main__":
    sys.exit(main())
