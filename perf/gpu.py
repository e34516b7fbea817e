"""Train ResNet-50 with autocast on a GPU, under torch's loader and ours, with 4, 8 and 16 workers.

With `--device cpu` it trains a tiny model for a moment, which shows only that the run works.
"""

import argparse
import itertools
import sys
import warnings
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models import resnet50

import threadloader
from threadloader.tools.bench.report import describe_machine, ratio_with_range, table
from threadloader.tools.bench.rounds import alternate, ratios
from threadloader.tools.bench.workload import folder_or_generated

LOADERS = {"torch": torch.utils.data.DataLoader, "threadloader": threadloader.DataLoader}


class OwnDataset(torch.utils.data.Dataset):
    def __init__(self, folder: ImageFolder) -> None:
        self.rows, self.transform = folder.samples, folder.transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        path, label = self.rows[index]
        return self.transform(Image.open(path).convert("RGB")), label


class Training:
    def __init__(self, device: torch.device, classes: int) -> None:
        tiny = torch.nn.Conv2d(3, classes, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
        model = (
            resnet50(num_classes=classes) if device.type != "cpu" else torch.nn.Sequential(*tiny)
        )
        self.device, self._model = device, model.to(device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 0.01, 0.9)

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> float:
        images = images.to(self.device, non_blocking=True, memory_format=torch.channels_last)
        with torch.autocast(self.device.type, torch.bfloat16):
            scores = self._model(images)
            loss = torch.nn.functional.cross_entropy(
                scores, labels.to(self.device, non_blocking=True)
            )
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.item()  # which waits for the GPU, as a loop that logs does


def images_a_second(kind: Any, dataset: Any, workers: int, training: Training, args: Any) -> float:
    """Over whole rounds of the workers, once what they had prefetched at the start is used up."""
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**8)
    options = {"num_workers": workers, "pin_memory": training.device.type == "cuda"}
    batches = iter(kind(dataset, args.batch_size, sampler=sampler, **options))

    def train(rounds: int) -> None:
        for batch in itertools.islice(batches, rounds * workers):
            training.step(*batch)

    train(2)
    start, rounds = perf_counter(), 0
    while not rounds or perf_counter() - start < args.seconds:
        train(1)
        rounds += 1
    return rounds * workers * args.batch_size / (perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.gpu", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: generated photos")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=3, help="of one timing")
    parser.add_argument("--rounds", type=int, default=3)
    args, rows = parser.parse_args(), []
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu tries the run with a tiny model")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.backends.cudnn.benchmark = True
    steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
    recipe = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.45, 0.225)])
    with folder_or_generated(args.folder) as path:
        folder = ImageFolder(path, recipe)
        training = Training(args.device, len(folder.classes))
        for dataset, workers in itertools.product((OwnDataset(folder), folder), args.workers):
            run = partial(images_a_second, dataset=dataset, workers=workers, training=training)
            runs = {name: partial(run, kind, args=args) for name, kind in LOADERS.items()}
            theirs, ours = alternate(runs, args.rounds).values()
            rates = [f"{median(each):,.0f}/s" for each in (theirs, ours)]
            ratio = ratio_with_range(ratios(ours, theirs))
            rows.append([type(dataset).__name__, str(workers), *rates, ratio])
    print(table(["dataset", "workers", *LOADERS, "ratio (range)"], rows))
    is_cuda = args.device.type == "cuda"
    print(f"\n{describe_machine()}, {torch.cuda.get_device_name() if is_cuda else args.device}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
