"""Named ranges for torch.profiler, free of cost while it is off."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.autograd import profiler

_NOTHING = nullcontext()


def profiled(stage: str) -> AbstractContextManager[Any]:
    if profiler._is_profiler_enabled:
        return profiler.record_function(f"threadloader.{stage}")
    return _NOTHING
