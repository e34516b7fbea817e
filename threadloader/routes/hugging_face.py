"""A Hugging Face stream only notes the state that it is given. It starts from there in every later
epoch of the same number, and from the beginning if set_epoch() has been given another."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..isolation.kinds import is_instance
from ..isolation.survey import Survey
from ..snapshots import is_stateful

_MODULE = "datasets.iterable_dataset"


class _OurState(dict[str, Any]):
    """Tells a state that the loader has loaded from one that the user has."""


def _streams_in(dataset: Any) -> list[Any]:
    """A dataset of the user's may hold some, and pass its state on to them."""
    if _MODULE not in sys.modules or not is_stateful(dataset):
        return []
    seen = Survey({"dataset": dataset}, copy_long_lists=False).seen.values()
    return [each for each in seen if is_instance(each, _MODULE, "IterableDataset")]


def _noted_state(stream: Any) -> Any:
    return getattr(stream, "_starting_state_dict", None)


def load_state(dataset: Any, state: Any) -> list[Any]:
    """Gives the Hugging Face streams that the state has reached."""
    dataset.load_state_dict(state)
    streams = [stream for stream in _streams_in(dataset) if _noted_state(stream)]
    for stream in streams:
        stream._starting_state_dict = _OurState(_noted_state(stream))
    return streams


def forget_loaded_state(dataset: Any) -> None:
    for stream in _streams_in(dataset):
        if isinstance(_noted_state(stream), _OurState):
            stream._starting_state_dict = None


@contextmanager
def in_saved_epoch(streams: list[Any]) -> Iterator[None]:
    epochs = [stream._epoch for stream in streams]  # tensors that all workers share
    for stream in streams:
        stream._epoch = (_noted_state(stream) or {}).get("epoch", stream._epoch)
    try:
        yield
    finally:
        for stream, epoch in zip(streams, epochs, strict=True):
            stream._epoch = epoch
