"""Time unedited datasets beside torch's loader, and see that the batches are the same."""

import random
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

import threadloader
from perf import other_datasets, pillow_datasets
from perf.arguments import image_run_parser
from perf.targets import Scorecard, epoch_seconds
from threadloader.tools.bench.rounds import alternate, ratios
from threadloader.tools.bench.workload import folder_or_generated

DATASETS = pillow_datasets.DATASETS | other_datasets.DATASETS


def make_loader(kind, dataset, batch_size: int, workers: int):
    return kind(
        dataset,
        batch_size,
        shuffle=hasattr(dataset, "__len__"),
        num_workers=workers,
        collate_fn=getattr(dataset, "collate_fn", None),
        generator=torch.Generator().manual_seed(0),
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,  # the datasets hold closures
    )


def seed_everything() -> None:
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


def count_same_samples(theirs, ours) -> int:
    def from_a_seed(loader):  # without workers, both draw from the program's generators
        batches = iter(loader)
        while not seed_everything() and (batch := next(batches, None)) is not None:
            yield batch

    for expected, batch in zip(from_a_seed(theirs), from_a_seed(ours), strict=True):
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    return ours.stats().samples


def main() -> int:
    parser = image_run_parser("perf.pipelines", __doc__)
    parser.add_argument("--only", action="append", choices=[make.__name__ for make in DATASETS])
    parser.add_argument("--rounds", type=int, default=7)
    parser.set_defaults(batch_size=16)
    args = parser.parse_args()
    card = Scorecard("pipeline", "torch", "threadloader")
    for make, required in DATASETS.items():
        if args.only and make.__name__ not in args.only:
            continue
        with folder_or_generated(args.folder) as folder, tempfile.TemporaryDirectory() as scratch:
            dataset = make(folder, Path(scratch))
            loaders = {
                name: make_loader(library.DataLoader, dataset, args.batch_size, args.workers)
                for name, library in {"theirs": torch.utils.data, "ours": threadloader}.items()
            }
            count = count_same_samples(**loaders)
            epochs = {name: partial(epoch_seconds, loader) for name, loader in loaders.items()}
            seconds = alternate(epochs, args.rounds)
        rates = [f"{count / median(each):,.0f}/s" for each in seconds.values()]
        card.add([make.__name__, *rates], ratios(*seconds.values()), required)
    return card.finish()


if __name__ == "__main__":
    sys.exit(main())
