"""Silences Pillow's warnings on one thread.

`warnings.catch_warnings` swaps the filters of the whole process, so threads that use it hide one
another's warnings and can restore the wrong filters. This adds one filter and leaves it in place:
it matches only on a thread that is inside `quiet_pillow`.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..interrupts import SafeLock

_thread = threading.local()
_adding = SafeLock()


class _MatchesWhileQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return getattr(_thread, "is_quiet", False)


class WhileDecoding(Warning, metaclass=_MatchesWhileQuiet):
    """A warning category that matches every warning, but only on a thread that is quiet."""


@contextmanager
def quiet_pillow() -> Iterator[None]:
    if not _filter_comes_first():
        with _adding:
            if not _filter_comes_first():
                warnings.filterwarnings("ignore", category=WhileDecoding, module=r"PIL\.")
    was_quiet, _thread.is_quiet = getattr(_thread, "is_quiet", False), True
    try:
        yield
    finally:
        _thread.is_quiet = was_quiet


def _filter_comes_first() -> bool:
    # From Python 3.14 on, each context may have filters of its own.
    filters = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    return any(entry[2] is WhileDecoding for entry in filters[:1])
