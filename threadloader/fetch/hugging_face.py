"""Resumes Hugging Face streams.

Their load_state_dict() only stores the state. They start from it in every later epoch of the same
number, and ignore it after set_epoch() with another.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..isolation.kinds import is_instance
from ..isolation.snapshot import Snapshot
from ..order.stateful import is_stateful

_MODULE = "datasets.iterable_dataset"


class _OurState(dict[str, Any]):
    """Marks a state as loaded by the loader, and not by the user."""


def _streams_in(dataset: Any) -> list[Any]:
    """Finds the Hugging Face streams in a dataset, which may pass its state on to them."""
    if _MODULE not in sys.modules or not is_stateful(dataset):
        return []
    seen = Snapshot({"dataset": dataset}).seen.values()
    return [each for each in seen if is_instance(each, _MODULE, "IterableDataset")]


def _stored_state(stream: Any) -> Any:
    return getattr(stream, "_starting_state_dict", None)


def load_state(dataset: Any, state: Any) -> list[Any]:
    """Loads the state, and returns the Hugging Face streams that it has reached."""
    dataset.load_state_dict(state)
    streams = [stream for stream in _streams_in(dataset) if _stored_state(stream)]
    for stream in streams:
        stream._starting_state_dict = _OurState(_stored_state(stream))
    return streams


def forget_loaded_state(dataset: Any) -> None:
    for stream in _streams_in(dataset):
        if isinstance(_stored_state(stream), _OurState):
            stream._starting_state_dict = None


def buffering_streams(dataset: Any) -> list[Any]:
    """Returns the streams if one has a shuffle buffer, whose samples a state would lose."""
    streams = _streams_in(dataset)
    return streams if any(_has_buffer(each._ex_iterable) for each in streams) else []


def _has_buffer(stage: Any) -> bool:
    if is_instance(stage, _MODULE, "BufferShuffledExamplesIterable") and stage.buffer_size > 1:
        return True
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return any(_has_buffer(each) for each in inner if each is not None)


@contextmanager
def in_saved_epoch(streams: list[Any], numbers: Sequence[int] = ()) -> Iterator[None]:
    """Puts the streams in the epochs of their states, or else in those of `numbers`."""
    epochs = [stream._epoch for stream in streams]  # tensors that all workers share
    for stream in streams:
        stream._epoch = (_stored_state(stream) or {}).get("epoch", stream._epoch)
    for stream, number in zip(streams, numbers, strict=False):
        stream._epoch = number
    try:
        yield
    finally:
        for stream, epoch in zip(streams, epochs, strict=True):
            stream._epoch = epoch
