"""`python -m threadloader bench`: this loader beside torch's, on both recipes."""

from pathlib import Path

from .compare import THREADLOADER, TORCH, compare, start_runners
from .loaders import explain_threadloader
from .report import describe_setup, results_table
from .workload import (
    RECIPES,
    Workload,
    default_library,
    default_workers,
    folder_or_generated,
    read_into_cache,
)

ROUNDS = 3


def bench(folder: Path | None, workers: int | None, batch_size: int, seconds: float) -> None:
    with folder_or_generated(folder) as root:
        workloads = [
            Workload(root, recipe, workers or default_workers(), batch_size, default_library())
            for recipe in RECIPES
        ]
        read_into_cache(workloads[0])
        source = folder or "generated photos that resemble ImageNet's"
        print(f"Medians of {ROUNDS} alternating rounds of {seconds:g} s on {source}\n")
        print(describe_setup(workloads[0]))

        for workload in workloads:
            print(f"\n{workload.recipe}: {RECIPES[workload.recipe]}\n", flush=True)
            with start_runners([TORCH, THREADLOADER]) as runners:
                results = compare(runners, workload, ROUNDS, seconds)
            print(results_table(results, baseline=TORCH.name))
        print(f"\n{explain_threadloader(workloads[0])}")
