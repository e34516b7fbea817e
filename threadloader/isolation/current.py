"""Thread-local state that the patched functions read. On other threads than workers it is None."""

import random
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch


class RandomStreams(Protocol):
    """A worker's random generators. `streams.Streams` implements it."""

    def on(self, device: torch.device) -> torch.Generator: ...

    def lend_state(self) -> np.ndarray: ...

    def settle(self) -> None: ...

    def seed_devices(self, seed: int) -> None: ...

    @property
    def torch(self) -> torch.Generator: ...

    @property
    def python(self) -> random.Random: ...

    @property
    def numpy(self) -> np.random.RandomState: ...

    def active(self) -> AbstractContextManager[None]: ...


class _Current(threading.local):
    streams: RandomStreams | None = None  # also set inside the calls of a loader with `seed=`
    worker_info: Any = None
    program: Any = None  # the worker's `Program`: its copy of all objects and variables
    ticket: Any = None  # its `Ticket` at the gate
    helpers: dict[int, dict[str, Any]] | None = None  # vars(current) of the threads it has started
    overrides: dict[Any, Any] | None = None  # the worker's values of what a process has only once
    new_storage: Callable[[int], Any] | None = None  # allocates in place of shared memory

    def __reduce__(self) -> str:  # cloudpickle comes here through a class's stand-ins
        return "current"


current = _Current()
