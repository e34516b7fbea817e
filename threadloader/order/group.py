"""What a rank can learn about the others without a collective call of its own."""

import os
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from torch import distributed

PATIENCE_SECONDS = 5.0  # for which a vote waits for the other ranks

_uses = Counter[str]()  # of each key, in this process


def group_size() -> int:
    """The size of the default process group, or 1 without one."""
    has_group = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if has_group else 1


def collectives() -> int:
    """Counts this rank's collective calls, in all of its groups."""
    return sum(map(_collectives_of, list(distributed.distributed_c10d._world.pg_map)))


def _collectives_of(group: Any) -> int:
    try:
        return group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):  # a back end that does not count
        return 0


def _use(subject: str) -> tuple[str, int]:
    """Returns a key for the store, and how often this rank has asked for it before.

    The ranks have the same key between the same two collective calls, so whatever one of them has
    done alone is forgotten at the next. torchrun may keep the store over a restart.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    key = f"threadloader/{attempt}/{_collectives_of(distributed.group.WORLD)}/{subject}"
    _uses[key] += 1
    return key, _uses[key] - 1


def first_value(subject: str, value: object, once: bool = False) -> str:
    """Returns the value of the first rank to ask about `subject`. No rank waits.

    With `once`, only the first question between two collective calls is compared.
    """
    key, earlier = _use(subject)
    if not (once and earlier):
        with suppress(AttributeError, RuntimeError):  # the store is private, and may be a dummy
            store = distributed.distributed_c10d._get_default_store()
            return store.compare_set(f"{key}/{earlier}", "", str(value)).decode()
    return str(value)


def is_unanimous(subject: str) -> bool:
    """Whether every rank asks this in time. All that ask get the same answer."""
    key, earlier = _use(subject)
    with suppress(AttributeError, RuntimeError):
        store, answer = distributed.distributed_c10d._get_default_store(), f"{key}/{earlier}"
        deadline, votes = time.monotonic() + PATIENCE_SECONDS, store.add(key, int(not earlier))
        while votes < group_size() and time.monotonic() < deadline and not store.check([answer]):
            time.sleep(0.005)
            votes = store.add(key, 0)
        return store.compare_set(answer, "", str(votes >= group_size())) == b"True"
    return False
