"""Time and memory to the first batch as the last of 1,024 ranks, on 100 million samples.

Each case runs in a process of its own, in a process group whose other ranks do not exist.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import data

from threadloader import DataLoader
from threadloader.tools.bench.report import describe_machine, table

SAMPLES, RANKS, BATCH_SIZE = 100_000_000, 1024, 32


def join_group(rank: int, ranks: int) -> None:
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)


def sharded(workers: int = 2) -> DataLoader:
    options = {"num_workers": workers, "collate_fn": len, "seed": 0}
    return DataLoader(range(SAMPLES), BATCH_SIZE, True, shard=True, **options)


def with_torchs_sampler() -> data.DataLoader:
    sampler = data.DistributedSampler(range(SAMPLES))
    return data.DataLoader(range(SAMPLES), BATCH_SIZE, sampler=sampler, collate_fn=len)


def late_state() -> dict:
    join_group(0, RANKS)
    batches = iter(loader := sharded(workers=0))
    for _ in range(len(loader) * 9 // 10):
        next(batches)
    distributed.destroy_process_group()
    return loader.state_dict()


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def first_batch(make, ranks: int, state: dict | None) -> tuple[float, float]:
    """Returns the seconds, and by how many MB the process's peak memory has grown."""
    join_group(ranks - 1, ranks)
    before, start, loader = peak_megabytes(), time.perf_counter(), make()
    if state:
        loader.load_state_dict(state)
    batches = iter(loader)
    assert next(batches) == BATCH_SIZE
    return time.perf_counter() - start, peak_megabytes() - before


def main() -> int:
    state = late_state()
    cases = {
        "shard=True, fresh": (sharded, RANKS, None),
        "resumed at 90%": (sharded, RANKS, state),
        "resumed at 90%, on 768 ranks": (sharded, 768, state),
        "torch's DistributedSampler, fresh": (with_torchs_sampler, RANKS, None),
    }
    results = {}
    for name, case in cases.items():
        # A fork's peak starts at its size, where a spawned process would inherit this one's peak.
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            results[name] = pool.submit(first_batch, *case).result()
    rows = [[name, f"{s * 1000:,.0f} ms", f"{mb:,.0f} MB"] for name, (s, mb) in results.items()]
    print(table(["", "first batch", "added memory"], rows), describe_machine(), sep="\n\n")
    return 0 if all(s < 1 and mb < 100 for s, mb in list(results.values())[:3]) else 1


if __name__ == "__main__":
    sys.exit(main())
