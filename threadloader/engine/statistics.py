"""The figures and the verdict of `stats()`."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from ..cache.sizes import format_size
from .jobs import Job, Times

_KEEPS_UP = 0.05  # the share of the time that a loop may wait and still count as fed
_LEAST_BATCH_SECONDS = 0.002  # with less work, handing a batch between processes would cost more

_VERDICTS = {
    None: "The loader keeps up: the training step sets the pace.",
    "storage": "Bound by storage: the workers mostly wait for data. Raise num_workers well above "
    "the number of cores, or move the data to a local disk.",
    "decoding": "Bound by decoding: the workers are busy computing. Raise num_workers if cores are "
    "free, and see explain() for a faster route.",
    "gil": "Bound by the GIL: the dataset is mostly Python, which threads cannot run at once. See "
    "explain() for a native route, load whole batches in __getitems__, or use free-threaded "
    "Python.",
    "turns": "Bound by turns: workers load one sample at a time, and only while the loop waits.",
    "transfer": "Bound by transfer: pinning and copying batches takes the time. Send fewer bytes, "
    "such as uint8 or float16, and convert them on the device.",
}
_IN_LOOP = (
    "Bound by gathering: these batches are so small that the loop makes them itself, and workers "
    "would not help. Use larger batches."
)
_NO_CORE = (
    "Bound by the cores: the workers are ready to run, but wait for a core. Other programs or "
    "threads are using them, or a quota limits this one. More workers would not help."
)


class Skipped(NamedTuple):
    sample: Any  # its index
    path: str | None
    reason: str


@dataclass(frozen=True)
class Stats:
    """Totals over the loader's epochs so far. Time between epochs is left out."""

    batches: int
    samples: int
    seconds: float
    waited_seconds: float  # that the training loop spent in iter() and next()
    workers: int
    worker_use: float  # the share of their time for which the workers were busy
    stage_seconds: Mapping[str, float]
    skipped: tuple[Skipped, ...]
    bound_by: str | None  # "storage", "decoding", "gil", "turns", "transfer"; None if it keeps up
    verdict: str
    cache_bytes: int = 0  # that the cache takes now, with its index
    cache_hits: int = 0  # files that it has served
    turns: str | None = None  # why workers load one sample at a time, if they do

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        waited = self.waited_seconds / self.seconds if self.seconds else 0.0
        delivered = f"{self.samples:,} samples, {self.batches:,} batches, {self.seconds:.2f} s"
        rows = [
            ("delivered", delivered),
            ("throughput", f"{self.samples_per_second:,.0f} samples/s"),
            ("loop waited", f"{self.waited_seconds:.2f} s ({waited:.0%})"),
            ("workers", f"{self.workers}, busy {self.worker_use:.0%}"),
        ]
        for stage, seconds in self.stage_seconds.items():
            rows.append((stage, f"{seconds / max(self.samples, 1) * 1e3:.3f} ms a sample"))
        if self.cache_bytes or self.cache_hits:
            rows.append(("cache", f"{format_size(self.cache_bytes)}, {self.cache_hits:,} hits"))
        if self.turns:
            rows.append(("turns", self.turns))
        if self.skipped:
            rows.append(("skipped", f"{len(self.skipped):,} samples, listed in .skipped"))
        return "\n".join([*(f"{name:<13}{value}" for name, value in rows), self.verdict])

    __repr__ = __str__  # for a notebook cell's value


@dataclass
class Counters:
    """The running totals, kept by the training thread alone."""

    batches: int = 0
    batches_in_loop: int = 0  # made by the training thread although there are workers
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    workers: Times = field(default_factory=Times)
    gil_batches: int = 0  # those that needed the GIL for most of their time, less the others
    cache_hits: int = 0
    turns: str | None = None
    stages: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    skipped: dict[str, Skipped] = field(default_factory=dict)
    images: Counter[tuple[str, str]] = field(default_factory=Counter)  # of the latest epoch alone
    _wait_started = _wait_ended = 0.0

    def start_wait(self, is_first: bool = False) -> None:
        """Call when the loop enters iter() or next(). Time between epochs does not count."""
        self._wait_started = perf_counter()
        self._wait_ended = self._wait_started if is_first else self._wait_ended

    def end_wait(self) -> None:
        now = perf_counter()
        self.seconds += now - self._wait_ended
        self.waited += now - self._wait_started
        self._wait_ended = now

    def add_batch(self, job: Job, size: int, stages: Mapping[str, float], inline: bool) -> None:
        self.batches += size > 0
        self.batches_in_loop += inline
        self.samples += size
        self.workers = self.workers.plus(job.times)
        for stage, seconds in stages.items():
            self.stages[stage] += seconds

    def summarise(self, workers: int, on_demand: bool, cpus: int, cache_bytes: int = 0) -> Stats:
        bound_by = self._bound_by(workers, on_demand, cpus) if self.batches else None
        verdict = _VERDICTS[bound_by] if self.batches else "No batch has been loaded yet."
        if bound_by not in (None, "transfer") and self.batches_in_loop > self.batches / 2:
            bound_by, verdict = "decoding", _IN_LOOP
        elif bound_by == "decoding" and self._wait_for_cores():
            verdict = _NO_CORE
        elif on_demand and not self.turns:
            verdict += f" Of the {workers} workers only one runs, while the loop waits, "
            verdict += "since that measured fastest."
        use = (
            min(self.workers.busy / (self.seconds * max(workers, 1)), 1.0) if self.seconds else 0.0
        )
        totals = self.batches, self.samples, self.seconds, self.waited
        stages, skipped = dict(self.stages), tuple(self.skipped.values())
        cache = cache_bytes, self.cache_hits
        return Stats(*totals, workers, use, stages, skipped, bound_by, verdict, *cache, self.turns)

    def loss_to_the_gil(self, workers: int, on_demand: bool, cpus: int) -> str | None:
        """Says what the GIL has cost so far, if the loop has waited on it beside idle cores."""
        usable, cpu = min(workers, cpus), self.workers.cpu
        at_best = max(self.seconds - self.waited, cpu / usable)
        is_worth_it = cpu > _LEAST_BATCH_SECONDS * self.batches and self.seconds > 1.3 * at_best
        if not (usable > 1 and is_worth_it and self._bound_by(workers, on_demand, cpus) == "gil"):
            return None
        return (
            f"The loop has waited {self.waited / self.seconds:.0%} of the time for a dataset that "
            f"is mostly Python. Its workers share the GIL, and have used {cpu / self.seconds:.1f} "
            f"of {usable} cores; on all of them the loop would go up to "
            f"{self.seconds / at_best:.1f} times as fast. Use free-threaded Python, or torch's "
            "loader if threadloader.verify(loader) finds that faster."
        )

    def _bound_by(self, workers: int, on_demand: bool, cpus: int) -> str | None:
        if self.waited <= _KEEPS_UP * self.seconds:
            return None
        if self.turns:
            return "turns"
        if self.stages.get("transfer", 0) > self.waited / 2:
            return "transfer"
        if self._wait_for_cores():
            return "decoding"
        busy, computes = self.workers.busy, self._runnable() >= 0.7 * self.workers.busy
        if "read" in self.stages:
            return "storage" if self.stages["read"] > busy / 2 and not computes else "decoding"
        if on_demand and cpus > 1:
            return "gil"
        if computes:
            return "decoding"
        # The workers spend their time blocked: on one another if about one core is in use.
        cores = self._runnable() / min(self.seconds, busy)
        if cores >= 0.8 * cpus:  # or on the scheduler, where that cannot be measured
            return "decoding"
        if cores < 0.6 or workers < 2:
            return "storage"
        return "decoding" if cores >= 1.5 else "gil" if self.gil_batches >= 0 else "storage"

    def _runnable(self) -> float:
        """The time for which workers had a core or were waiting for one."""
        busy, cpu, sampled, queued = self.workers
        return cpu + (busy * queued / sampled if sampled else 0.0)

    def _wait_for_cores(self) -> bool:
        """Whether the workers are mostly short of cores.

        Workers also block on one that has lost its core while it holds the GIL.
        """
        busy, cpu, runnable = self.workers.busy, self.workers.cpu, self._runnable()
        if runnable >= 0.7 * busy:
            return runnable - cpu > 0.25 * busy
        waits_to_read = self.stages.get("read", 0) > busy / 2
        return not waits_to_read and runnable > max(2 * cpu, 0.6 * min(self.seconds, busy))
