"""Time `cache=`: its later epochs beside torch's loader, and the rest beside no cache.

The part on slow storage needs Linux and gcc.
"""

import itertools
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torchvision.datasets import ImageFolder

import threadloader
from perf.arguments import image_run_parser
from perf.latency import delayed_opens
from perf.pillow_datasets import own_dataset
from perf.targets import Scorecard, epoch_seconds
from threadloader.tools.bench.process import own_process
from threadloader.tools.bench.rounds import alternate, ratios
from threadloader.tools.bench.workload import Workload, folder_or_generated

ROOMY = "2GB"
SLOW_WORKERS = 8
# With the least ratio to torch's loader.
REQUIRED = {"training recipe": 10, "validation": 25, "own Pillow dataset": 4.5}


def link_photos(source: Path, target: Path, count: int, suffix: str) -> Path:
    """A folder of `count` links. The cache goes by path, so each is a file of its own to it."""
    samples = ImageFolder(source).samples
    for number, (path, label) in zip(range(count), itertools.cycle(samples)):
        link = target / str(label) / f"{number}{suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path(path).resolve())
    return target


def make_dataset(name: str, folder: Path):
    if name == "own Pillow dataset":
        return own_dataset(folder, None)
    recipe = "eval" if name == "validation" else "train"
    return Workload(folder, recipe, 0, 0, "torchvision").dataset()


class Comparison:
    """Loaders of one dataset, timed by turns. Each method gives the seconds of two of them."""

    def __init__(self, name: str, folder: Path, args, workers: int) -> None:
        self.dataset, self._rounds = make_dataset(name, folder), args.rounds
        self._arguments = {"batch_size": args.batch_size, "num_workers": workers, "shuffle": True}

    def _loader(self, library=threadloader, **options):
        return library.DataLoader(
            self.dataset, **self._arguments, persistent_workers=True, **options
        )

    def _by_turns(self, other: Callable[[], float], cached: Callable[[], float]):
        return tuple(alternate({"other": other, "cached": cached}, self._rounds).values())

    def later_epochs(self, size: int | str, library=threadloader):
        other = self._loader(library)
        with closing(self._loader(cache=size)) as cached:
            epoch_seconds(other), epoch_seconds(cached)
            return self._by_turns(partial(epoch_seconds, other), partial(epoch_seconds, cached))

    def first_epochs(self):
        def first(size: str | None) -> float:
            with closing(self._loader(cache=size)) as loader:
                return epoch_seconds(loader)

        return self._by_turns(partial(first, None), partial(first, ROOMY))

    def whole_size(self) -> int:
        with closing(self._loader(cache=ROOMY)) as loader:
            epoch_seconds(loader), epoch_seconds(loader)
            if loader.stats().cache_hits != len(self.dataset):
                sys.exit(f"error: the photos do not fit in {ROOMY}; lower --files")
            return loader.stats().cache_bytes


def on_slow_storage(folder: Path, args) -> dict[str, tuple[list[float], list[float]]]:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    comparison = Comparison("training recipe", folder, args, SLOW_WORKERS)
    sizes = {"everything cached": ROOMY, "a quarter cached": comparison.whole_size() // 4}
    return {name: comparison.later_epochs(size) for name, size in sizes.items()}


def main() -> int:
    parser = image_run_parser("perf.cache", __doc__)
    parser.add_argument("--files", type=int, default=1024, help="the photos are repeated up to it")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.workers, args.batch_size, args.files, args.rounds) <= 0:
        parser.error("--workers, --batch-size, --files and --rounds must be positive")
    card = Scorecard("run", "beside", "its rate", "with cache=")

    def add(run: str, beside: str, seconds, count: int, least: float | None = None) -> None:
        rates = [f"{count / median(each):,.0f}/s" for each in seconds]
        card.add([run, beside, *rates], ratios(*seconds), least)

    with folder_or_generated(args.folder) as photos, tempfile.TemporaryDirectory() as scratch:
        folder = link_photos(photos, Path(scratch, "fast"), args.files, ".jpg")
        slow_count = SLOW_WORKERS * args.batch_size
        slow = link_photos(photos, Path(scratch, "slow"), slow_count, ".slow.jpg")
        time.sleep(0.1)  # the cache does not trust the times of a file that was just written
        for name, least in REQUIRED.items():
            comparison = Comparison(name, folder, args, args.workers)
            quarter = comparison.whole_size() // 4
            beside_torch = comparison.later_epochs(ROOMY, torch.utils.data)
            add(f"{name}, everything cached", "torch", beside_torch, args.files, least)
            add(
                f"{name}, a quarter cached",
                "no cache",
                comparison.later_epochs(quarter),
                args.files,
            )
            add(f"{name}, first epoch", "no cache", comparison.first_epochs(), args.files, 0.87)
        with delayed_opens(), own_process() as process:
            for name, seconds in process.submit(on_slow_storage, slow, args).result().items():
                add(f"training recipe, 20 ms a file, {name}", "no cache", seconds, slow_count)
    return card.finish()


if __name__ == "__main__":
    sys.exit(main())
