"""Time the start of an epoch with 16 workers, and measure its memory, beside torch's loader.

An epoch has started once every worker has delivered a batch. Each run is a new process.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
import warnings
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import threadloader
from threadloader.tools.bench.report import describe_machine, megabytes, table
from threadloader.tools.bench.usage import memory_bytes, process_tree

WORKERS, BATCH_SIZE, ROUNDS = 16, 16, 3
LOADERS = {"torch": torch.utils.data.DataLoader, "threadloader": threadloader.DataLoader}


class Rows(Dataset):
    def __init__(self, rows: Any, load: Any) -> None:
        self.rows, self.load = rows, load

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.load(self.rows[index])


class Stream(IterableDataset):
    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __iter__(self) -> Any:
        return map(len, itertools.islice(self.rows, get_worker_info().id, None, WORKERS))


def paths() -> list[str]:
    return [f"train/{number // 1000:05}/{number:08}.jpg" for number in range(10_000_000)]


def records() -> Dataset:
    def annotation(number: int) -> dict[str, Any]:
        outline = [[float(number + step) for step in range(24)]]
        return {"bbox": [number, 1.0, 2.0, 3.0], "segmentation": outline, "category_id": 1}

    rows = [
        {"file_name": f"{number}.jpg", "annotations": list(map(annotation, range(7)))}
        for number in range(100_000)
    ]
    return Rows(rows, lambda row: sum(each["bbox"][2] for each in row["annotations"]))


def with_transformers() -> Dataset:
    import transformers

    processor = transformers.CLIPImageProcessor(size=16, crop_size=16)
    image = np.zeros((32, 32, 3), np.uint8)
    return Rows(range(9999), lambda _: processor(image, return_tensors="pt").pixel_values)


def with_matplotlib() -> Dataset:
    import matplotlib.pyplot as plt

    return Rows(range(9999), lambda row: plt.get_cmap("viridis")(np.arange(row % 9)).sum())


DATASETS = {
    "10 million paths": lambda: Rows(paths(), len),
    "the same as a stream": lambda: Stream(paths()),
    "100,000 COCO-like records": records,
    "transformers": with_transformers,
    "matplotlib": with_matplotlib,
}


def measure(name: str, loader: str) -> tuple[float, int]:
    """The seconds, and the memory that the loader has added by then."""
    warnings.simplefilter("ignore")
    dataset = DATASETS[name]()
    before, start = memory_bytes(process_tree()), time.perf_counter()
    batches = iter(LOADERS[loader](dataset, BATCH_SIZE, num_workers=WORKERS))
    list(itertools.islice(batches, WORKERS))
    seconds = time.perf_counter() - start
    return seconds, memory_bytes(process_tree()) - before


def in_new_process(name: str, loader: str) -> list[float]:
    command = [sys.executable, "-m", "perf.starts", "--one", name, loader]
    return json.loads(subprocess.check_output(command))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.starts", description=__doc__)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        print(json.dumps(measure(*one)))
        return 0
    rows, holds = [], True
    for name in DATASETS:
        runs = [[in_new_process(name, loader) for loader in LOADERS] for _ in range(ROUNDS)]
        theirs, ours = ([*map(median, zip(*each, strict=True))] for each in zip(*runs, strict=True))
        is_met = ours[0] <= theirs[0] + 1 and ours[1] <= theirs[1]
        cells = [f"{each[0]:.2f} s, {megabytes(each[1])}" for each in (theirs, ours)]
        rows.append([name, *cells, "" if is_met else "MISSED"])
        holds &= is_met
    print(table(["dataset", *LOADERS, ""], rows), f"\n\n{describe_machine()}", sep="")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
