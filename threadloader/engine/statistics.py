"""The figures and the verdict of `stats()`."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .jobs import Job
from .pacing import ON_DEMAND

_KEEPS_UP = 0.05  # the share of the time that a loop may wait and still count as fed

_VERDICTS = {
    None: "The loader keeps up: the training step sets the pace.",
    "storage": "Bound by storage: the workers mostly wait for data. Raise num_workers well above "
    "the number of cores, or move the data to a local disk.",
    "decoding": "Bound by decoding: the workers are busy computing. Raise num_workers if cores are "
    "free, and see explain() for a faster route.",
    "gil": "Bound by the GIL: the dataset is mostly Python, which threads cannot run at once. See "
    "explain() for a native route, load whole batches in __getitems__, or use free-threaded "
    "Python.",
    "transfer": "Bound by transfer: pinning and copying batches takes the time. Send fewer bytes, "
    "such as uint8 or float16, and convert them on the device.",
}
_IN_LOOP = (
    "Bound by gathering: these batches are so small that the loop makes them itself, and workers "
    "would not help. Use larger batches."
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
    bound_by: str | None  # "storage", "decoding", "gil", "transfer", or None if it keeps up
    verdict: str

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
        if self.skipped:
            rows.append(("skipped", f"{len(self.skipped):,} samples, listed in .skipped"))
        return "\n".join([*(f"{name:<13}{value}" for name, value in rows), self.verdict])


@dataclass
class Counters:
    """The running totals, kept by the training thread alone."""

    batches: int = 0
    batches_in_loop: int = 0  # made by the training thread although there are workers
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    worker_busy: float = 0.0
    worker_cpu: float = 0.0
    kernel_seconds: float = 0.0  # the part of `worker_busy` that deferred images took
    stages: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    skipped: dict[str, Skipped] = field(default_factory=dict)
    images: Counter[tuple[str, str]] = field(default_factory=Counter)  # of the latest epoch alone

    def add_batch(self, job: Job, size: int, stages: Mapping[str, float], inline: bool) -> None:
        self.batches += size > 0
        self.batches_in_loop += inline
        self.samples += size
        self.worker_busy += job.busy_seconds
        self.worker_cpu += job.cpu_seconds
        for stage, seconds in stages.items():
            self.stages[stage] += seconds

    def summarise(self, workers: int, pace: int, cpus: int) -> Stats:
        bound_by = self._bound_by(workers, pace, cpus) if self.batches else None
        verdict = _VERDICTS[bound_by] if self.batches else "No batch has been loaded yet."
        if bound_by not in (None, "transfer") and self.batches_in_loop > self.batches / 2:
            bound_by, verdict = "decoding", _IN_LOOP
        elif pace < workers:
            how = "one runs, while the loop waits" if pace == ON_DEMAND else f"{pace} may run"
            verdict += f" Of the {workers} workers only {how}, since that measured fastest."
        use = min(self.worker_busy / (self.seconds * max(workers, 1)), 1.0) if self.seconds else 0.0
        totals = self.batches, self.samples, self.seconds, self.waited
        stages, skipped = dict(self.stages), tuple(self.skipped.values())
        return Stats(*totals, workers, use, stages, skipped, bound_by, verdict)

    def _bound_by(self, workers: int, pace: int, cpus: int) -> str | None:
        if self.waited <= _KEEPS_UP * self.seconds:
            return None
        if self.stages.get("transfer", 0) > self.waited / 2:
            return "transfer"
        if "read" in self.stages:
            return "storage" if self.stages["read"] > self.worker_busy / 2 else "decoding"
        if pace < workers:
            return "gil"
        if self.worker_cpu >= 0.7 * self.worker_busy:
            return "decoding"
        # The workers spend their time blocked: on one another if about one core is in use.
        cores = self.worker_cpu / min(self.seconds, self.worker_busy)
        if cores >= 0.8 * cpus:  # or on the scheduler
            return "decoding"
        return "storage" if cores < 0.6 or workers < 2 else "gil" if cores < 1.5 else "decoding"
