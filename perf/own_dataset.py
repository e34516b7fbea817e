"""Time a user's own Pillow dataset, which no native route can take, beside torch's loader."""

import contextlib
import sys
from statistics import median

from PIL import Image

import threadloader
from perf.arguments import image_run_parser
from perf.targets import Scorecard
from threadloader.bench.compare import Contender, compare, start_runners
from threadloader.bench.loaders import loader_arguments, start_torch
from threadloader.bench.report import megabytes
from threadloader.bench.rounds import ratios
from threadloader.bench.workload import Workload, folder_or_generated, read_into_cache


class Photos:
    def __init__(self, workload: Workload, fused: bool = False) -> None:
        folder = workload.dataset()
        self.samples, self.fused = folder.samples, fused
        self.transform = threadloader.fuse(folder.transform) if fused else folder.transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int):
        path, label = self.samples[index]
        return self.transform(path if self.fused else Image.open(path).convert("RGB")), label


def with_torch(workload: Workload):
    return start_torch(workload, dataset=Photos(workload))


@contextlib.contextmanager
def with_threads(workload: Workload, fused: bool = False):
    arguments = loader_arguments(workload) | {"dataset": Photos(workload, fused)}
    with contextlib.closing(threadloader.DataLoader(**arguments)) as loader:
        yield iter(loader)


def with_fuse(workload: Workload):
    return with_threads(workload, fused=True)


def main() -> int:
    args = image_run_parser("perf.own_dataset", __doc__).parse_args()
    contenders = [
        Contender("torch", with_torch),
        Contender("threadloader", with_threads),
        Contender("threadloader with fuse", with_fuse),
    ]
    with folder_or_generated(args.folder) as folder, start_runners(contenders) as runners:
        workload = Workload(folder, "train", args.workers, args.batch_size, "torchvision")
        read_into_cache(workload)
        results = compare(runners, workload, rounds=7, seconds=2)
    card, theirs = Scorecard("loader", "images/s", "memory"), results["torch"]
    for name, result in results.items():
        cells = [name, f"{median(result.rates):,.0f}", megabytes(result.peak_memory_bytes)]
        card.add(
            cells, ratios(result.rates, theirs.rates), 0.95 if name == "threadloader" else None
        )
    return card.finish() or results["threadloader"].peak_memory_bytes >= theirs.peak_memory_bytes


if __name__ == "__main__":
    sys.exit(main())
