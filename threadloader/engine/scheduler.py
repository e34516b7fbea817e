"""What the operating system's scheduler reports about this process and its threads."""

import ctypes
import os
import sys
from time import perf_counter, process_time
from typing import NamedTuple

if sys.platform != "win32":
    import resource

# PyDLL keeps the GIL during a call. Winning it back from a busy loop takes up to 5 ms each time.
_libc = ctypes.PyDLL(None) if sys.platform == "linux" else None


class Usage(NamedTuple):
    """The whole process's running totals, or the difference between two readings."""

    seconds: float
    cpu_seconds: float
    sleeps: int  # how often a thread has blocked; always 0 on Windows

    @classmethod
    def now(cls) -> "Usage":
        sleeps = 0 if sys.platform == "win32" else resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        return cls(perf_counter(), process_time(), sleeps)

    def since(self, start: "Usage") -> "Usage":
        seconds, cpu_seconds = self.seconds - start.seconds, self.cpu_seconds - start.cpu_seconds
        return Usage(seconds, cpu_seconds, self.sleeps - start.sleeps)


def run_queue_seconds() -> float:
    """How long the calling thread has waited for a core in all. Only Linux tells; elsewhere 0."""
    if _libc is None or (file := _libc.open(b"/proc/thread-self/schedstat", os.O_CLOEXEC)) < 0:
        return 0.0
    text = ctypes.create_string_buffer(96)
    try:
        _libc.read(file, text, ctypes.c_size_t(len(text) - 1))
    finally:
        _libc.close(file)
    fields = text.value.split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else 0.0
