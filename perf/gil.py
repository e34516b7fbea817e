"""Time what the GIL costs: the training step beside a worker, and a dataset made of tiny calls.

On free-threaded Python, with PYTHON_GIL=0, it times instead how a pure-Python dataset scales.
"""

import sys
import threading
import time
import warnings
from contextlib import closing
from functools import partial
from statistics import median

import torch
from PIL import Image
from torchvision import transforms

from perf.arguments import image_run_parser
from perf.targets import Scorecard, epoch_seconds
from threadloader import DataLoader
from threadloader.tools.bench.loaders import loader_arguments
from threadloader.tools.bench.rounds import alternate, ratios
from threadloader.tools.bench.workload import Workload, folder_or_generated

TINY_CALLS, STEPS = 4000, 10
# Samples, rounds, and whether each epoch is the first of a new loader.
GIL_BOUND_EPOCHS = (12_000, 5, True), (1_200, 15, True), (1_200, 15, False)


def tiny_step(calls: int = TINY_CALLS) -> None:
    value = torch.ones(8)
    for _ in range(calls):
        value = value + 1


def step_times() -> tuple[float, float]:
    """The wall and the CPU seconds of a step."""
    cpu = time.thread_time()
    wall = epoch_seconds(range(STEPS), tiny_step)
    return wall / STEPS, (time.thread_time() - cpu) / STEPS


def step_beside_a_worker(workload: Workload) -> tuple[float, float]:
    """The window is so deep that the worker stays busy although nobody takes a batch."""
    arguments = loader_arguments(workload) | {"prefetch_factor": 40, "native": True}
    with closing(DataLoader(**arguments)) as loader:
        batches = iter(loader)
        next(batches)
        (worker,) = (each for each in threading.enumerate() if each.name == "threadloader-0")
        worker_cpu = partial(time.clock_gettime, time.pthread_getcpuclockid(worker.ident))
        cpu, wall = worker_cpu(), time.perf_counter()
        times = step_times()
        if worker_cpu() - cpu < 0.7 * (time.perf_counter() - wall):
            print("warning: the worker was not busy throughout this round", file=sys.stderr)
        return times


def add_step(card: Scorecard, workload: Workload, rounds: int) -> None:
    """Two cores that share hardware slow each other whatever they run. The second row leaves that
    out: it shows only the time for which the step was blocked."""
    runs = {"alone": step_times, "beside": partial(step_beside_a_worker, workload)}
    alone, beside = alternate(runs, rounds).values()
    wall, cpu = zip(*beside, strict=True)
    for name, baseline, mark in (
        (f"step of {TINY_CALLS:,} tiny calls: alone, then beside a native worker", alone, 1.15),
        ("the step beside the worker: its CPU time, then its wall time", zip(cpu), None),
    ):
        before = [times[0] for times in baseline]
        card.add([name, milliseconds(before), milliseconds(wall)], ratios(wall, before), most=mark)


def milliseconds(seconds) -> str:
    return f"{median(seconds) * 1000:,.1f} ms"


class Digits:
    """A user's own MNIST class."""

    def __init__(self, count: int) -> None:
        self.images = torch.randint(0, 256, (count, 28, 28), dtype=torch.uint8).numpy()
        normalise = transforms.Normalize((0.1307,), (0.3081,))
        self.transform = transforms.Compose([transforms.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int):
        return self.transform(Image.fromarray(self.images[index])), index % 10


class TensorDigits(Digits):
    """The same without Pillow, and so without any help from the kernel."""

    def __getitem__(self, index: int):
        return (torch.from_numpy(self.images[index])[None] / 255 - 0.1307) / 0.3081, index % 10


class PurePython:
    def __len__(self) -> int:
        return 2000

    def __getitem__(self, index: int) -> int:
        return sum(number * index % 7 for number in range(5000))


def first_epoch(dataset, workers: int, batch_size: int = 64, calls: int = 0) -> float:
    """Of a new loader, so that the time which it takes to find its pace counts."""
    loader = DataLoader(dataset, batch_size, True, num_workers=workers)
    return epoch_seconds(loader, partial(tiny_step, calls))


def add(card: Scorecard, name: str, baseline, measured, rounds: int, **mark) -> None:
    before, after = alternate({"baseline": baseline, "measured": measured}, rounds).values()
    cells = [name, milliseconds(before), milliseconds(after)]
    card.add(cells, ratios(before, after) if "least" in mark else ratios(after, before), **mark)


def add_gil_bound(card: Scorecard, kind: type, quick: bool) -> None:
    """No workers against 4, with batches of 32 and a step of 500 tiny calls."""
    step = partial(tiny_step, 500)
    for samples, rounds, is_first in GIL_BOUND_EPOCHS:
        dataset = kind(samples)
        if is_first:
            runs = [partial(first_epoch, dataset, n, 32, 500) for n in (0, 4)]
        else:
            loaders = [DataLoader(dataset, 32, True, num_workers=n) for n in (0, 4)]
            runs = [partial(epoch_seconds, loader, step) for loader in loaders]
            for run in runs:
                run()
        which = "first epoch" if is_first else "later epochs"
        name = f"{which} of {samples:,} {kind.__name__}: no workers, then 4"
        add(card, name, *runs, 1 if quick else rounds, most=1.15)


def main() -> int:
    parser = image_run_parser("perf.gil", __doc__)
    parser.add_argument("--quick", action="store_true", help="one round, to see that it runs")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    card = Scorecard("what", "baseline", "measured")
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        one, two = (partial(first_epoch, PurePython(), workers) for workers in (1, 2))
        add(card, "pure-Python epoch: 1 worker, then 2", one, two, 9, least=1.6)
        return card.finish()
    with folder_or_generated(args.folder) as folder:
        workload = Workload(folder, "train", 1, args.batch_size, "torchvision")
        add_step(card, workload, 1 if args.quick else 41)
    for kind in (Digits, TensorDigits):
        add_gil_bound(card, kind, args.quick)
    return card.finish()


if __name__ == "__main__":
    sys.exit(main())
