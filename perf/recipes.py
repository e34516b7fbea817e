"""Time augmentation recipes beside torch's loader, on the same torchvision ImageFolder."""

import sys
from functools import partial
from statistics import median
from typing import Any

from torchvision import transforms

from perf.arguments import image_run_parser
from threadloader.tools.bench import BenchError
from threadloader.tools.bench.loaders import explain_threadloader, start_threadloader, start_torch
from threadloader.tools.bench.measure import measure_speed
from threadloader.tools.bench.report import ratio_with_range, table
from threadloader.tools.bench.rounds import alternate, ratios
from threadloader.tools.bench.workload import Workload, folder_or_generated, read_into_cache

# Each with the ratio to torch's loader that it must reach.
AUGMENTATIONS = {
    "RandAugment()": (transforms.RandAugment(), 2.5),
    "ColorJitter(0.4, 0.4, 0.4, 0.1)": (transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), 4.0),
}
LOADERS = {"torch": start_torch, "threadloader": start_threadloader}


def augmented(plain: Workload, step: Any) -> Workload:
    """The training recipe with `step` after its crop and flip."""

    class Augmented(Workload):
        def dataset(self) -> Any:
            dataset = super().dataset()
            dataset.transform.transforms.insert(2, step)
            return dataset

    return Augmented(**vars(plain))


def compare(plain: Workload, rounds: int, seconds: float) -> bool:
    read_into_cache(plain)
    rows, reached = [], []
    for name, (step, required) in AUGMENTATIONS.items():
        workload = augmented(plain, step)
        print(explain_threadloader(workload), end="\n\n")
        runs = {
            loader: partial(measure_speed, start, workload, seconds)
            for loader, start in LOADERS.items()
        }
        theirs, ours = (
            [speed.images_per_second for speed in speeds]
            for speeds in alternate(runs, rounds).values()
        )
        gains = ratios(ours, theirs)
        rates = [f"{median(each):,.0f}/s" for each in (theirs, ours)]
        rows.append([name, *rates, ratio_with_range(gains), f"{required:g}"])
        reached.append(median(gains) >= required)
    print(table(["crop, flip and", *LOADERS, "ratio (range)", "required"], rows))
    print(f"\n{plain.workers} workers, batches of {plain.batch_size}, median of {rounds} rounds.")
    return all(reached)


def main() -> int:
    parser = image_run_parser("perf.recipes", __doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    args = parser.parse_args()
    if min(args.workers, args.batch_size, args.rounds, args.seconds) <= 0:
        parser.error("--workers, --batch-size, --rounds and --seconds must be positive")
    with folder_or_generated(args.folder) as folder:
        plain = Workload(folder, "train", args.workers, args.batch_size, "torchvision")
        try:
            return 0 if compare(plain, args.rounds, args.seconds) else 1
        except BenchError as error:
            parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
