"""Gives transformers' seeded masking collator a generator for each worker, as processes have."""

import weakref
from typing import Any

from ..patching import When, patch
from .current import current
from .generators import reseed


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


@patch(
    "transformers.data.data_collator",
    When.WORKERS,
    [],
    without="all workers would draw the same masks",
)
def _give_collators_a_generator_each(module: Any) -> None:
    """`DataCollatorForLanguageModeling` with a seed tells workers apart by their process. Its
    `generator` becomes one for each worker."""
    collator: Any = getattr(module, "DataCollatorForLanguageModeling", None)
    if hasattr(collator, "create_rng"):  # which came with its seed argument
        collator.generator = _GeneratorPerWorker()
