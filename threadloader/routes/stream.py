"""Batches from an iterable dataset, of which every worker iterates its own copy."""

import copy
import inspect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from ..batches.staging import Staging
from ..engine.ranges import profiled
from ..isolation.generators import set_global_states, set_state, state_of
from ..snapshots import fingerprint, is_stateful, snapshot_of
from .base import Epoch, Failure, Loaded, Request, Route, Work
from .hugging_face import forget_loaded_state, in_saved_epoch, load_state
from .python import may_skip
from .worker import Worker, part

_FINGERPRINTED = 4  # samples


@dataclass
class _Stream:
    samples: Iterator[Any]
    resumed: list[Any]  # the Hugging Face streams that go on from a saved state
    ended: bool = False
    count: int = 0  # samples taken, with those that failed
    batches: int = 0
    fingerprint: int | None = None  # of its first samples


def state_between_epochs(worker: Worker) -> dict[str, Any]:
    """Where an idle worker's random streams stand, which a replay must start from."""
    streams = worker.scope.streams
    return {
        "first_random": streams.states() if streams else {},
        "first_generators": [state_of(generator) for generator in worker.scope.generators],
    }


def _own_states(**holders: Any) -> dict[str, Any]:
    try:
        return {name: snapshot_of(each) for name, each in holders.items() if is_stateful(each)}
    except Exception:  # some datasets give their state only to the main process; replay serves
        return {}


class StreamRoute(Route):
    def __init__(self, epoch: Epoch, batch_size: int | None) -> None:
        self._epoch = epoch
        self._batch_size = batch_size or 1

    def begin(self, worker: Worker) -> None:
        epoch = self._epoch
        saved = copy.deepcopy(epoch.streams[worker.number]) if epoch.streams else {}
        worker.source, worker.doing = None, lambda: "in the dataset's __iter__"
        if epoch.seeded:
            worker.reseed(epoch, "stream", worker.number)
        else:
            set_global_states(saved.get("first_random", {}))
            states = saved.get("first_generators", ())
            for generator, state in zip(worker.scope.generators, states, strict=False):
                set_state(generator, state)
        forget_loaded_state(worker.dataset)
        resumed = load_state(worker.dataset, saved["dataset"]) if "dataset" in saved else []
        with in_saved_epoch(resumed):
            stream = worker.source = _Stream(iter(worker.dataset), resumed)
        if "iterator" in saved:
            stream.samples.load_state_dict(saved["iterator"])  # type: ignore[attr-defined]
        batches, count = saved.get("batches", 0), saved.get("count", 0)
        if "dataset" in saved or "iterator" in saved or saved.get("ended"):
            stream.ended, stream.batches, stream.count = saved.get("ended", False), batches, count
            set_global_states(saved.get("random", {}))
        while stream.batches < batches and not stream.ended:
            self._load(worker, None)  # collating too keeps the random streams where they were
        if stream.count < count:
            raise RuntimeError("cannot resume: the dataset ends before the saved position")
        if stream.fingerprint not in (None, saved.get("first_fingerprint", stream.fingerprint)):
            warnings.warn(
                f"{type(worker.dataset).__qualname__} resumes by replay, but does not begin as it "
                "did in the saved epoch. If its order has changed, this epoch repeats some samples "
                "and lacks others. Give it state_dict() and load_state_dict(), or set its epoch "
                "before iter(loader).",
                stacklevel=1,
            )

    def work(self, request: Request) -> Work:
        staging = self._epoch.delivery.reserve() if self._epoch.threaded else None
        return Work([part(self._load, staging, worker=request.worker)])

    def _load(self, worker: Worker, staging: Staging | None) -> Loaded:
        stream, loaded, start = worker.source, Loaded(), perf_counter()
        worker.doing = lambda: f"loading sample {stream.count} of its stream"
        with profiled("load"), in_saved_epoch(stream.resumed):
            samples = self._take(worker, stream, loaded)
        loaded.seconds["load"] = perf_counter() - start
        if not stream.batches:
            stream.fingerprint = fingerprint(samples[:_FINGERPRINTED])
        incomplete = stream.ended and len(samples) + len(loaded.failures) < self._batch_size
        if samples and not (incomplete and self._epoch.drop_last):
            loaded.size = len(samples)
            try:
                worker.collate(samples if self._epoch.batched else samples[0], loaded, staging)
            except StopIteration:  # in torch it ends this worker's stream, and not the epoch
                loaded.size, stream.ended = 0, True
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
        iterator = None if stream.samples is worker.dataset else stream.samples
        own = _own_states(dataset=worker.dataset, iterator=iterator)
        if own and self._epoch.seeded and worker.scope.streams:
            own["random"] = worker.scope.streams.states()
        if not own and stream.fingerprint is not None:
            own["first_fingerprint"] = stream.fingerprint
        return {"batches": stream.batches, "count": stream.count, "ended": stream.ended, **own}
