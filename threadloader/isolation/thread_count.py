"""Sets how many threads torch's operators use, for the calling thread alone."""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import torch


@cache
def _setters() -> list[Any]:
    # Windows looks for a name in one library alone. Other systems search what it links to.
    library = "libiomp5md.dll" if sys.platform == "win32" else torch._C.__file__
    found = []
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        with suppress(OSError, AttributeError):  # a build without OpenMP or without MKL
            found.append(ctypes.CDLL(library)[name])
    return found


def set_own_thread_count(count: int, /) -> None:
    """Like torch.set_num_threads, but without affecting the threads that start later."""
    if count < 1:
        raise RuntimeError("set_num_threads expects a positive integer")
    torch.get_num_threads()  # its first call on a thread would undo the setting
    for setter in _setters():
        setter(count)
