"""Compares two runs, finds the likely cause of a difference, and reports it."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Integral
from typing import Any, NamedTuple

from torch.utils.data import DataLoader as TorchLoader

from .digests import Entry
from .runs import Run, Runner

_ABSENT = Entry("", None, "nothing")
_CROWDED_RUNS = 3
_TRIALS = 3  # that a remedy must pass, since a race may miss one
_NATIVE = (
    "The native code gives other values, the same in every run. With native=False the batches are "
    "torch's, bit for bit."
)
_UNSEEDED = (
    "torch's own batches differ from run to run, so there is nothing to match. Look for "
    "something that no seed controls, such as default_rng() without a seed or the time."
)
_UNKNOWN = (
    "Not found. torch's first epoch repeats, and ours differ even with native=False and one sample "
    "at a time. Look for state that samples keep in a C library or in what was passed to shared()."
)


class Difference(NamedTuple):
    """The first place where two runs differ. Epochs and batches count from 0."""

    epoch: int
    batch: int
    row: int | None  # the sample's position in the batch, where that can be told
    index: Any  # the sample's index in the dataset, where that can be told
    field: str
    torch: str
    threads: str

    def __str__(self) -> str:
        sample = "" if self.row is None else f", sample {self.row}"
        index = "" if self.index is None else f" (dataset index {self.index!r})"
        return (
            f"epoch {self.epoch}, batch {self.batch}{sample}{index}, field batch{self.field}: "
            f"torch gave {self.torch}, threadloader gave {self.threads}"
        )


@dataclass(frozen=True)
class Report:
    """The result of `verify`. As text it gives all that was found.

    Attributes:
        same: whether the batches were equal bit for bit. None if torch's workers failed or hung.
        speedup: torch's time for the batches over ours. None if either loader failed.
    """

    same: bool | None
    speedup: float | None
    _lines: dict[str, str]

    def __str__(self) -> str:
        return "\n".join(
            textwrap.fill(text, 100, initial_indent=f"{name + ':':<12}", subsequent_indent=" " * 12)
            for name, text in self._lines.items()
            if text
        )

    __repr__ = __str__  # for a notebook cell's value


def verify(loader: TorchLoader[Any], batches: int = 50, epochs: int = 2) -> Report:
    """Loads the same batches on torch's worker processes and on threads, and compares them.

    The loader, its sampler and the program's random generators are left as they were.

    Args:
        loader: torch's DataLoader or threadloader's.
        batches: how many to take from each epoch.
        epochs: how many to start. Edits that outlast an epoch show only in the second.
    """
    if not isinstance(loader, TorchLoader):
        raise TypeError(f"loader must be a DataLoader, got {type(loader).__qualname__}")
    for name, value in (("batches", batches), ("epochs", epochs)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{name} must be a positive int, got {value!r}")
    runner = Runner(loader)
    crowd = runner.crowded()
    # torch goes first each time: a fork is safest before threads have run, and changes nothing.
    theirs = runner.on_processes(batches, epochs)
    their_time = theirs if theirs.error else runner.on_processes(batches, 1, digests=False)
    is_repeatable = bool(theirs.error) or _repeats(theirs, runner.on_processes(batches, 1))
    their_crowd = theirs if theirs.error else crowd.on_processes(batches, 1)
    ours = runner.on_threads(batches, epochs)
    our_time = ours if ours.error else runner.on_threads(batches, 1, digests=False)

    same, lines = _judge(runner, theirs, ours, batches, is_repeatable)
    if same and not their_crowd.error:
        for _ in range(_CROWDED_RUNS):
            is_same, crowded = _judge(
                crowd, their_crowd, crowd.on_threads(batches, 1), batches, True
            )
            if is_same is False:
                crowded["result"] += f" That shows with {crowd.workers} workers that switch often."
                same, lines = False, crowded
                break
        else:
            lines["result"] += f" So were those of {crowd.workers} workers that switch often."
    speedup = None
    if not (their_time.error or our_time.error) and our_time.seconds:
        speedup = their_time.seconds / our_time.seconds
        lines["speed-up"] = (
            f"{speedup:.2f}x: {our_time.seconds:.2f} s against {their_time.seconds:.2f} s for "
            f"{len(our_time.digests[0])} batches on {runner.workers} workers, with their start"
        )
    lines["warnings"] = " ".join(ours.warnings)
    lines["not tested"] = "No training step ran, so neither did anything that your loop changes."
    if runner.settings.seeded:
        lines["note"] = "seed= was left out. By design it draws other numbers than torch does."
    return Report(same, speedup, lines)


def _judge(
    runner: Runner, theirs: Run, ours: Run, batches: int, is_repeatable: bool
) -> tuple[bool | None, dict[str, str]]:
    count, difference = sum(map(len, theirs.digests)), _first_difference(theirs, ours)
    if difference:
        cause = _cause(runner, theirs, ours, batches) if is_repeatable else _UNSEEDED
        return False, {"result": "The batches differ.", "first at": str(difference), "cause": cause}
    if theirs.error:
        hung = "DataLoader timed out" in str(theirs.error)
        failure = f"hung (timed out after {runner.timeout:g} s)" if hung else "failed"
        delivered = f"threadloader delivered {sum(map(len, ours.digests))} batches"
        return None, {
            "result": f"Not compared: torch's workers {failure} after {count} batches.",
            "torch": "" if hung else _describe(theirs.error),
            "threads": f"{delivered}, then raised {_describe(ours.error)}"
            if ours.error
            else delivered,
        }
    if ours.error:
        result = "threadloader failed where torch's workers did not."
        return False, {"result": result, "cause": _describe(ours.error)}
    if not count:
        return None, {"result": "Not compared: the loader has no batches."}
    return True, {
        "result": f"The same: {count} batches in {len(theirs.digests)} epochs, bit for bit."
    }


def _describe(error: Exception) -> str:
    """Shortens an error to a line. The last line of torch's message is the worker's own error."""
    lines = str(error).strip().splitlines() or [""]
    message = lines[-1] if lines[0].startswith("Caught ") else f"{type(error).__name__}: {lines[0]}"
    return " ".join([message, *getattr(error, "__notes__", ())])


def _first_difference(theirs: Run, ours: Run) -> Difference | None:
    """Finds the first difference among the batches that came before any error."""
    for epoch, (expected, got) in enumerate(zip(theirs.digests, ours.digests, strict=False)):
        pairs = zip(expected, got, strict=False)
        if not (theirs.error or ours.error):
            pairs = zip_longest(expected, got, fillvalue=[_ABSENT])  # type: ignore[assignment]
        for batch, (right, actual) in enumerate(pairs):
            entries = [
                each for each in zip_longest(right, actual, fillvalue=_ABSENT) if each[0] != each[1]
            ]
            if not entries:
                continue
            left, other = min(entries, key=lambda pair: pair[0].row or 0)  # the earliest sample
            indices = theirs.indices[epoch][batch : batch + 1]
            index = _index_of(indices[0], left.row) if indices else None
            gave = (
                other.value if other.field == left.field else f"batch{other.field}, {other.value}"
            )
            return Difference(epoch, batch, left.row, index, left.field, left.value, gave)
    return None


def _index_of(indices: Any, row: int | None) -> Any:
    if row is not None:
        return list(indices)[row]
    return None if isinstance(indices, list) else indices


def _cause(runner: Runner, theirs: Run, ours: Run, batches: int) -> str:
    """Repeats the runs, changing one thing at a time, and tells what that has shown."""
    extent, settings = (batches, len(theirs.digests)), runner.settings

    def always(right: Run, run: Callable[[], Run]) -> bool:
        return all(_repeats(right, run()) for _ in range(_TRIALS))

    if settings.isolation == "none":
        if always(theirs, lambda: runner.on_threads(*extent, isolation="auto", native=False)):
            return 'With isolation="auto" and native=False the batches are torch\'s.'
        return _UNKNOWN
    is_steady = always(ours, lambda: runner.on_threads(*extent))
    may_be_native = is_steady and settings.native is not False
    if may_be_native and always(theirs, lambda: runner.on_threads(*extent, native=False)):
        return _NATIVE
    if not always(theirs, lambda: runner.in_turns(*extent)):
        return _UNKNOWN
    return (
        "A race: one sample at a time, the batches are torch's. So workers share something that "
        "is not thread-safe, such as what was passed to shared(). Put a lock around its use."
    )


def _repeats(run: Run, again: Run) -> bool:
    """Whether a run, which may be shorter, gave the same batches."""
    return not again.error and all(
        old == new
        for before, after in zip(run.digests, again.digests, strict=False)
        for old, new in zip(before, after, strict=False)
    )
