"""What the patched functions consult. On a thread that is not a worker all of it is None."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .streams import Streams


class _Current(threading.local):
    streams: "Streams | None" = None
    worker_info: Any = None
    helpers: dict[int, dict[str, Any]] | None = None  # vars(current) of the threads it has started
    new_storage: Callable[[int], Any] | None = None  # stands in for shared memory


current = _Current()
