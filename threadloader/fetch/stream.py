"""Batches from an iterable dataset, of which every worker iterates its own copy."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from ..batches.staging import Staging
from ..isolation.generators import set_global_states, set_state, state_of
from ..order.stateful import fingerprint, is_stateful, snapshot_of
from .base import Fetcher, Work
from .epoch_counters import restore_counters
from .hugging_face import buffering_streams, forget_loaded_state, in_saved_epoch, load_state
from .profiling import profiled
from .records import Epoch, Failure, Loaded, Request
from .worker import Worker

_FINGERPRINTED = 4  # samples


@dataclass
class _Stream:
    """One worker's iterator over the dataset, and how far it has come."""

    samples: Iterator[Any]
    resumed: list[Any]  # the Hugging Face streams that go on from a saved state
    buffering: list[Any]  # those that have to resume by replay
    epochs: list[int]  # the numbers of their epochs
    ended: bool = False
    has_drawn: bool = False  # random numbers that another rank could not draw again
    count: int = 0  # samples taken, with those that failed
    batches: int = 0
    fingerprint: int | None = None  # of its first samples


def state_between_epochs(worker: Worker, epoch: Epoch) -> dict[str, Any]:
    """Returns an idle worker's random states and counters, which a replay starts from."""
    assert epoch.baseline is not None
    streams = worker.scope.streams
    return {
        "first_random": streams.states() if streams else {},
        "first_generators": [state_of(generator) for generator in worker.scope.generators],
        "first_counters": epoch.baseline.counters_in(worker.dataset),
    }


def _state_dicts(**holders: object) -> dict[str, Any]:
    try:
        return {name: snapshot_of(each) for name, each in holders.items() if is_stateful(each)}
    except Exception:  # some datasets give their state only to the main process; replay serves
        return {}


class StreamFetcher(Fetcher):
    def open(self, worker: Worker) -> _Stream:
        """Starts the worker's iterator, at the saved position if there is one."""
        streams = self.epoch.saved_streams
        saved = copy.deepcopy(streams[worker.number]) if streams else {}
        worker.activity = lambda: "in the dataset's __iter__"
        if self.settings.seeded:
            worker.reseed(self.epoch, "stream", worker.number)
        else:
            set_global_states(saved.get("first_random", {}))
            states = saved.get("first_generators", ())
            for generator, state in zip(worker.scope.generators, states, strict=False):
                set_state(generator, state)
        forget_loaded_state(worker.dataset)
        epochs: list[int] = []
        if "dataset" in saved:
            resumed, buffering = load_state(worker.dataset, saved["dataset"]), []
        else:
            # A stream that had ended does not run again, and goes on from its counters' end.
            restore_counters(worker.dataset, saved.get("counters", saved.get("first_counters", {})))
            epochs = next((each["first_epochs"] for each in streams if "first_epochs" in each), [])
            buffering = buffering_streams(worker.dataset)
            resumed = buffering if epochs else []
        with in_saved_epoch(resumed, epochs):
            samples = iter(()) if "counters" in saved else iter(worker.dataset)
        stream = _Stream(samples, resumed, buffering, epochs)
        self._catch_up(worker, stream, saved)
        return stream

    def _catch_up(self, worker: Worker, stream: _Stream, saved: dict[str, Any]) -> None:
        """Brings the stream to the saved position: by its own state, or else by replay."""
        if "iterator" in saved:
            stream.samples.load_state_dict(saved["iterator"])  # type: ignore[attr-defined]
        batches, count = saved.get("batches", 0), saved.get("count", 0)
        if "dataset" in saved or "iterator" in saved or saved.get("ended"):
            stream.ended, stream.batches, stream.count = saved.get("ended", False), batches, count
            set_global_states(saved.get("random", {}))
        while stream.batches < batches and not stream.ended:
            self._load(worker, stream, None)  # collate_fn too may draw random numbers
        if stream.count < count:
            raise RuntimeError("cannot resume: the dataset ends before the saved position")
        if stream.fingerprint not in (None, saved.get("first_fingerprint", stream.fingerprint)):
            raise ValueError(
                f"cannot resume: {type(worker.dataset).__qualname__} resumes by replay, but does "
                "not begin as it did in the saved epoch. Give it state_dict() and "
                "load_state_dict(), or set its epoch before iter(loader)."
            )

    def work(self, request: Request) -> Work:
        return Work(partial(self._load_next, self.epoch.delivery.reserve()))

    def _load_next(self, staging: Staging, worker: Worker, stream: _Stream) -> Loaded:
        count = self.settings.batch_size or 0
        return self._deferring(partial(self._load, worker, stream), worker, count, staging)

    def _load(self, worker: Worker, stream: _Stream, staging: Staging | None) -> Loaded:
        settings, start, wanted = self.settings, perf_counter(), self.settings.batch_size or 1
        worker.activity = lambda: f"loading sample {stream.count} of its stream"
        with profiled("load"), in_saved_epoch(stream.resumed, stream.epochs):
            samples, failures = self._take(worker, stream, 0 if stream.ended else wanted)
        seconds, batch, size = {"load": perf_counter() - start}, None, 0
        if not stream.batches:
            stream.fingerprint = fingerprint(samples[:_FINGERPRINTED])
            stream.epochs = stream.epochs or [each.epoch for each in stream.buffering]
        if samples and not (settings.drop_last and len(samples) + len(failures) < wanted):
            try:
                to_collate, count = samples if settings.batched else samples[0], len(samples)
                batch, seconds["collate"] = worker.collate(to_collate, staging)
                size = count
            except StopIteration:  # in torch it ends this worker's stream, and not the epoch
                stream.ended = True
        stream.batches += 1
        return Loaded(batch, size, failures, seconds, stream.ended, self._state(worker, stream))

    def _take(self, worker: Worker, stream: _Stream, count: int) -> tuple[list[Any], list[Failure]]:
        samples, failures = [], []
        for offset in range(count):
            worker.between_samples()
            worker.rows.next_sample()
            try:
                samples.append(next(stream.samples))
            except StopIteration:
                stream.ended = True
                break
            except Exception as error:
                if not self._may_skip(error):
                    raise
                if inspect.isgenerator(stream.samples):
                    error.add_note(
                        'on_error="skip" cannot skip this: a generator ends at its first error, '
                        "and the rest of its samples would be lost. Catch the error inside it."
                    )
                    raise
                place = f"{stream.count} of worker {worker.number}"
                failures.append(Failure(offset, place, None, error))
            stream.count += 1
        return samples, failures

    def _state(self, worker: Worker, stream: _Stream) -> dict[str, Any]:
        iterator = None if stream.samples is worker.dataset else stream.samples
        own = {} if stream.buffering else _state_dicts(dataset=worker.dataset, iterator=iterator)
        if own and self.settings.seeded and worker.scope.streams:
            own["random"] = worker.scope.streams.states()
        if not own:
            own = self._state_for_replay(worker, stream)
        if not (self.settings.seeded or stream.has_drawn) and worker.scope.streams:
            stream.has_drawn = worker.scope.streams.have_drawn()
        if stream.has_drawn:
            own["has_drawn"] = True
        return {"batches": stream.batches, "count": stream.count, "ended": stream.ended, **own}

    def _state_for_replay(self, worker: Worker, stream: _Stream) -> dict[str, Any]:
        state: dict[str, Any] = {"first_epochs": stream.epochs} if stream.epochs else {}
        if stream.fingerprint is not None:
            state["first_fingerprint"] = stream.fingerprint
        if stream.ended and self.epoch.baseline:
            state["counters"] = self.epoch.baseline.counters_in(worker.dataset, more_passes=1)
        return state
