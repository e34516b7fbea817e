"""Check that things end: ten thousand short epochs leave nothing, and a stuck process exits."""

import ctypes
import gc
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import torch
from torch.utils.data import IterableDataset, TensorDataset
from torchvision import datasets, transforms
from tqdm import trange

from threadloader import DataLoader
from threadloader.tools.bench.report import describe_machine, megabytes, table
from threadloader.tools.bench.workload import folder_or_generated

EPOCHS, WARM_UP = 10_000, 500
ALLOWED_BYTES, ALLOWED_SECONDS = 20e6, 2

STUCK = """
import signal, sys, threading, time, torch
from threadloader import DataLoader, shared
signal.signal(signal.SIGINT, signal.default_int_handler)
stuck = shared(threading.Event())

def hang(samples):
    stuck.set()
    while True:
        {hang}

batches = iter(DataLoader(range(9), num_workers=2, collate_fn=hang))
stuck.wait()
print(flush=True)
{ending}
"""
HANGS = {"asleep": "time.sleep(3600)", "in torch": "torch.ones(99, 99) @ torch.ones(99, 99)"}


class Flaky:
    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.ones(50_000) * (1 // int(random.random() > 0.05))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Flaky()[index] for index in range(4))


def churn(sources: list, epochs: int) -> tuple[int, int, int]:
    """Threads, descriptors and memory afterwards."""
    loaders = [
        DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent)
        for dataset in sources
        for persistent in (False, True)
    ]
    for _ in trange(epochs, leave=False, disable=None):
        with suppress(ZeroDivisionError):
            for _ in random.choice(loaders):
                if random.random() < 0.2:
                    break
    del loaders
    gc.collect()
    time.sleep(1)
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)  # freed memory that malloc keeps is no leak
    process = psutil.Process()
    return process.num_threads(), process.num_fds(), process.memory_info().rss


def exit_seconds(hang: str, interrupted: bool) -> float:
    source = STUCK.format(hang=hang, ending="next(batches)" if interrupted else "")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as process:
        process.stdout.readline()
        if interrupted:
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
        start = time.perf_counter()
        clean = process.wait(60) == (-signal.SIGINT if interrupted else 0)
    return time.perf_counter() - start if clean else float("inf")


def main() -> int:
    random.seed(0)
    with folder_or_generated(None) as folder:
        recipe = transforms.Compose([transforms.RandomResizedCrop(160), transforms.ToTensor()])
        photos = torch.utils.data.Subset(datasets.ImageFolder(folder, recipe), range(6))
        sources = [Flaky(), Stream(), TensorDataset(torch.ones(8, 99)), photos]
        before, after = churn(sources, WARM_UP), churn(sources, EPOCHS)
    rows = [
        [f"after {name}", str(threads), str(descriptors), megabytes(memory)]
        for name, (threads, descriptors, memory) in {
            f"{WARM_UP} epochs": before,
            f"{EPOCHS:,} more": after,
        }.items()
    ]
    print(table(["", "threads", "descriptors", "memory"], rows), end="\n\n")
    times = {
        name: [exit_seconds(hang, each) for each in (False, True)] for name, hang in HANGS.items()
    }
    rows = [[name, *(f"{seconds:.2f} s" for seconds in both)] for name, both in times.items()]
    print(table(["stuck worker", "normal exit", "Ctrl-C"], rows), describe_machine(), sep="\n\n")
    flat = after[:2] == before[:2] and after[2] - before[2] < ALLOWED_BYTES
    return 0 if flat and max(map(max, times.values())) < ALLOWED_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
