"""Classes that are both another library's loader and ours."""

from functools import cache
from typing import Any


@cache
def threaded_subclass(kind: Any, ours: Any) -> Any:
    """Puts `ours` between the subclass `kind` and torch's, where its super() calls arrive."""

    class Threaded(kind, ours):
        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _new_threaded, (kind, ours), self.__getstate__()

    Threaded.__name__, Threaded.__qualname__ = kind.__name__, kind.__qualname__
    return Threaded


def _new_threaded(kind: type, ours: type) -> Any:
    return object.__new__(threaded_subclass(kind, ours))
