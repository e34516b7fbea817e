"""Batches from an iterable dataset, of which every worker iterates its own copy."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from ..batches.staging import Staging
from ..engine.ranges import profiled
from ..isolation.generators import global_states, set_global_states
from ..snapshots import is_stateful, snapshot_of
from .base import Epoch, Failure, Loaded, Request, Route, Work
from .python import may_skip
from .worker import Worker, part


@dataclass
class _Stream:
    samples: Iterator[Any]
    first_random: dict[str, Any] | None  # what a replay starts from
    ended: bool = False
    count: int = 0  # samples taken, with those that failed
    batches: int = 0


class StreamRoute(Route):
    def __init__(self, epoch: Epoch, batch_size: int | None) -> None:
        self._epoch = epoch
        self._batch_size = batch_size or 1

    def begin(self, worker: Worker) -> None:
        epoch = self._epoch
        saved = epoch.streams[worker.number] if epoch.streams else {}
        worker.source, worker.doing = None, lambda: "in the dataset's __iter__"
        owns_random = worker.scope.streams is not None
        if epoch.seeded:
            worker.reseed(epoch, "stream", worker.number)
        if owns_random and saved.get("first_random"):
            set_global_states(saved["first_random"])
        keeps_first = owns_random and epoch.reuses_workers and not epoch.seeded
        first_random = global_states() if keeps_first else None
        if "dataset" in saved:
            worker.dataset.load_state_dict(saved["dataset"])
        stream = worker.source = _Stream(iter(worker.dataset), first_random)
        if "iterator" in saved:
            stream.samples.load_state_dict(saved["iterator"])  # type: ignore[attr-defined]
        if "dataset" in saved or "iterator" in saved or saved.get("ended"):
            stream.ended, stream.count, stream.batches = (
                saved["ended"],
                saved["count"],
                saved["batches"],
            )
            if owns_random and saved.get("random"):
                set_global_states(saved["random"])
        while stream.batches < saved.get("batches", 0) and not stream.ended:
            self._load(worker, None)  # collating too keeps the random streams where they were
        if stream.count < saved.get("count", 0):
            raise RuntimeError("cannot resume: the dataset ends before the saved position")

    def work(self, request: Request) -> Work:
        staging = self._epoch.delivery.reserve() if self._epoch.threaded else None
        return Work([part(self._load, staging, worker=request.worker)])

    def _load(self, worker: Worker, staging: Staging | None) -> Loaded:
        stream, loaded, start = worker.source, Loaded(), perf_counter()
        worker.doing = lambda: f"loading sample {stream.count} of its stream"
        with profiled("load"):
            samples = self._take(worker, stream, loaded)
        loaded.seconds["load"] = perf_counter() - start
        incomplete = stream.ended and len(samples) + len(loaded.failures) < self._batch_size
        if samples and not (incomplete and self._epoch.drop_last):
            loaded.size = len(samples)
            worker.collate(samples if self._epoch.batched else samples[0], loaded, staging)
        stream.batches += 1
        loaded.stream_ended = stream.ended
        loaded.stream_state = self._state(worker, stream)
        return loaded

    def _take(self, worker: Worker, stream: _Stream, loaded: Loaded) -> list[Any]:
        samples = []
        for offset in range(0 if stream.ended else self._batch_size):
            worker.check_stopping()
            try:
                samples.append(next(stream.samples))
            except StopIteration:
                stream.ended = True
                break
            except Exception as error:
                if not may_skip(self._epoch, error):
                    raise
                if inspect.isgenerator(stream.samples):
                    error.add_note(
                        'on_error="skip" cannot skip this: a generator ends at its first error, '
                        "and the rest of its samples would be lost. Catch the error inside it."
                    )
                    raise
                place = f"{stream.count} of worker {worker.number}"
                loaded.failures.append(Failure(offset, place, None, error))
            stream.count += 1
        return samples

    def _state(self, worker: Worker, stream: _Stream) -> dict[str, Any]:
        state = {
            "batches": stream.batches,
            "count": stream.count,
            "ended": stream.ended,
            "first_random": stream.first_random,
        }
        holders = {"dataset": worker.dataset}
        if stream.samples is not worker.dataset:
            holders["iterator"] = stream.samples
        # Some datasets give their state only to the main process. Replay serves those.
        with suppress(Exception):
            own = {name: snapshot_of(each) for name, each in holders.items() if is_stateful(each)}
            if own and self._epoch.seeded:
                own["random"] = global_states()
            state |= own
        return state
