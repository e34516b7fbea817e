"""Time whole epochs of training ShuffleNetV2 0.5x on the CPU, under torch's loader and ours."""

import sys
from functools import partial
from statistics import median
from time import perf_counter

import torch
from torchvision.models import shufflenet_v2_x0_5

import threadloader
from perf.arguments import image_run_parser
from threadloader.tools.bench.report import describe_machine, ratio_with_range, table
from threadloader.tools.bench.rounds import alternate, ratios
from threadloader.tools.bench.workload import Workload, folder_or_generated

LOADERS = {
    "torch": torch.utils.data.DataLoader,
    "threadloader": threadloader.DataLoader,
    'threadloader, cache="2GB"': partial(threadloader.DataLoader, cache="2GB"),
}


def train_epoch(model, optimizer, batches) -> float:
    start = perf_counter()
    for images, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return perf_counter() - start


def main() -> int:
    parser = image_run_parser("perf.training", __doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.set_defaults(batch_size=16)
    args = parser.parse_args()
    if min(args.workers, args.batch_size, args.rounds) <= 0:
        parser.error("--workers, --batch-size and --rounds must be positive")
    with folder_or_generated(args.folder) as folder:
        workload = Workload(folder, "train", args.workers, args.batch_size, "torchvision")
        dataset = torch.utils.data.Subset(workload.dataset(), workload.indices())
        options = {"shuffle": True, "num_workers": args.workers, "persistent_workers": True}
        sources = {
            name: make(dataset, args.batch_size, **options) for name, make in LOADERS.items()
        }
        sources["batches made beforehand"] = list(
            torch.utils.data.DataLoader(dataset, args.batch_size)
        )
        for source in sources.values():  # starts the workers and fills the cache
            for _ in source:
                pass
        model = shufflenet_v2_x0_5(num_classes=len(dataset.dataset.classes))
        train = partial(train_epoch, model, torch.optim.SGD(model.parameters(), 0.01, 0.9))
        train(sources["batches made beforehand"][:2])
        seconds = alternate(
            {name: partial(train, each) for name, each in sources.items()}, args.rounds
        )
    rows = [
        [name, f"{median(each):.2f} s", ratio_with_range(ratios(seconds["torch"], each))]
        for name, each in seconds.items()
    ]
    print(table(["loader", f"epoch of {len(dataset):,} photos", "speed (range)"], rows))
    print(f"\n{describe_machine()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
