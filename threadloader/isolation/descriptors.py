"""The bare file descriptors that a worker has opened, which close when it ends."""

import os
import sys
from contextlib import suppress

if sys.platform != "win32":
    import fcntl

_owners: dict[int, "Descriptors"] = {}


class Descriptors:
    """Something else may have closed one, and its number may be in use again. So each is marked,
    with the owner that the system keeps for signals, and is closed only if it still has the mark.
    """

    def add(self, descriptor: int) -> None:
        if sys.platform != "win32":
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
                _owners[descriptor] = self

    def discard(self, descriptor: int) -> None:
        _owners.pop(descriptor, None)

    def close(self) -> None:
        for descriptor, owner in _owners.copy().items():
            if owner is self and sys.platform != "win32":
                self.discard(descriptor)
                with suppress(OSError):
                    if fcntl.fcntl(descriptor, fcntl.F_GETOWN) == os.getpid():
                        os.close(descriptor)
