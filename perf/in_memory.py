"""Time MNIST and a TensorDataset beside torch's loader, on the same unchanged datasets."""

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, transforms

import threadloader
from perf.targets import Scorecard, epoch_seconds
from threadloader.tools.bench.rounds import alternate, ratios

ROUNDS = 5
TORCH_SHARE = 5  # torch is timed on a fifth of the samples, to keep the run short


def compare(card: Scorecard, name: str, dataset, batch_size: int, torch_workers, least: float):
    def rate(kind, data, workers):
        loader = kind(data, batch_size, True, num_workers=workers, persistent_workers=workers > 0)
        epoch_seconds(loader)
        return lambda: len(data) / epoch_seconds(loader)

    part = Subset(dataset, range(len(dataset) // TORCH_SHARE))
    runs = {str(count): rate(torch.utils.data.DataLoader, part, count) for count in torch_workers}
    rates = alternate(runs | {"ours": rate(threadloader.DataLoader, dataset, 2)}, ROUNDS)
    ours = rates.pop("ours")
    workers, theirs = max(rates.items(), key=lambda item: median(item[1]))
    cells = [name, f"{median(theirs):,.0f}/s, {workers} workers", f"{median(ours):,.0f}/s"]
    card.add(cells, ratios(ours, theirs), least=least)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.in_memory", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds MNIST/raw/*.gz")
    folder = parser.parse_args().folder
    recipe = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
    with tempfile.TemporaryDirectory() as scratch:
        raw = Path(scratch, "MNIST", "raw")
        raw.mkdir(parents=True)
        for packed in (folder / "MNIST" / "raw").glob("*.gz"):
            datasets.utils.extract_archive(shutil.copyfile(packed, raw / packed.name))
        digits = datasets.MNIST(scratch, transform=recipe)
    table = TensorDataset(torch.rand(500_000, 32), torch.arange(500_000))

    card = Scorecard("dataset", "torch", "threadloader, 2 workers")
    run = partial(compare, card)
    run("MNIST, ToTensor and Normalize, batches of 64", digits, 64, [2], least=30)
    run("TensorDataset of 32 floats, batches of 256", table, 256, [0, 1, 2], least=5)
    return card.finish()


if __name__ == "__main__":
    sys.exit(main())
