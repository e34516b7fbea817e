"""Results as text that reads in a terminal and pastes into Markdown."""

import contextlib
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median

import PIL
import torch

from ...engine.cores import usable_cpus
from .compare import Result
from .rounds import ratios
from .usage import MEMORY_MEASURE
from .workload import Workload


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table with names in the first column and numbers in the others."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for row in (header, rule, *rows):
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def results_table(results: Mapping[str, Result], baseline: str) -> str:
    rows = []
    for name, result in results.items():
        gains = ratios(result.rates, results[baseline].rates)
        first_batch = median(speed.first_batch_seconds for speed in result.speeds)
        cpu = median(speed.cpu_seconds_per_image for speed in result.speeds)
        rows.append(
            [
                name,
                f"{median(result.rates):,.0f}",
                "1" if name == baseline else ratio_with_range(gains),
                f"{first_batch * 1000:,.0f} ms",
                f"{cpu * 1000:.2f}",
                megabytes(result.peak_memory_bytes),
            ]
        )
    header = ["loader", "images/s", "ratio (range)", "first batch", "CPU s/1,000 images", "memory"]
    return table(header, rows)


def ratio_with_range(per_round: Sequence[float]) -> str:
    return f"{median(per_round):.2f} ({min(per_round):.2f}-{max(per_round):.2f})"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def describe_machine() -> str:
    return (
        f"{_processor()}, {usable_cpus()} CPUs, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}, torch {torch.__version__}, Pillow {PIL.__version__}"
    )


def describe_setup(workload: Workload) -> str:
    sizes = [Path(path).stat().st_size for path, _ in workload.samples()]
    return (
        f"- Machine: {describe_machine()}\n"
        f"- Files: {len(sizes):,} of {len(workload.dataset()):,}, "
        f"{fmean(sizes) / 1000:,.0f} KB on average, repeated from the page cache\n"
        f"- Loaders: {workload.workers} workers each, float32 batches of {workload.batch_size}, "
        f"{workload.library}'s ImageFolder and transforms\n"
        f"- CPU and memory: over all processes; memory is peak {MEMORY_MEASURE}"
    )


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "unknown processor"
