"""Gives transformers' seeded masking collator a generator for each worker, as processes have."""

import sys
import weakref
from typing import Any

from .current import current
from .generators import reseed
from .patching import once


class _GeneratorPerWorker:
    """The collator's `generator`. Each worker starts without one, as each process does, and the
    one that the collator then makes is seeded with its seed plus the worker's id."""

    def __init__(self) -> None:
        # By worker and not on the collator, which all workers share if it is a global.
        self._made: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()

    def __get__(self, collator: Any, owner: type | None = None) -> Any:
        if collator is None:
            return self
        if current.worker_info is None or collator.seed is None:
            return vars(collator).get("generator")
        return self._made.get(current.streams, {}).get(id(collator), (None, None))[1]

    def __set__(self, collator: Any, generator: Any) -> None:
        if current.worker_info is None or collator.seed is None:
            vars(collator)["generator"] = generator
            return
        if generator is not None:
            reseed(generator, collator.seed + current.worker_info.id)
        # With the collator, so that its id is not given to another.
        self._made.setdefault(current.streams, {})[id(collator)] = collator, generator


@once
def patch_masking_collator() -> None:
    collator = sys.modules["transformers.data.data_collator"].DataCollatorForLanguageModeling
    if hasattr(collator, "create_rng"):  # which came with its seed argument
        collator.generator = _GeneratorPerWorker()
