"""Time the first batch of a fresh epoch of a million samples, and of one resumed at 90%."""

import itertools
import sys
import time
from functools import partial
from statistics import median

from threadloader import DataLoader
from threadloader.tools.bench.report import describe_machine, table
from threadloader.tools.bench.rounds import alternate

SAMPLES = 1_000_000


def make_loader(batch_size: int, workers: int = 2) -> DataLoader:
    return DataLoader(range(SAMPLES), batch_size, True, num_workers=workers, collate_fn=len)


def first_batch_seconds(batch_size: int, state: dict | None) -> float:
    start, loader = time.perf_counter(), make_loader(batch_size)
    if state:
        loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - start


def main() -> int:
    rows, extras = [], []
    for batch_size in (256, 8):
        loader = make_loader(batch_size, workers=0)
        sum(itertools.islice(loader, int(0.9 * len(loader))))
        states = {"fresh": None, "resumed": loader.state_dict()}
        runs = {
            name: partial(first_batch_seconds, batch_size, each) for name, each in states.items()
        }
        fresh, resumed = map(median, alternate(runs, 5).values())
        rows.append([str(batch_size), f"{fresh * 1000:.0f} ms", f"{resumed * 1000:.0f} ms"])
        extras.append(resumed - fresh)
    print(table(["batch size", "fresh", "resumed at 90%"], rows), describe_machine(), sep="\n\n")
    return 0 if max(extras) < 1 else 1


if __name__ == "__main__":
    sys.exit(main())
