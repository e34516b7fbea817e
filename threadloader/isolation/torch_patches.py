"""Makes torch treat a worker thread as it treats a worker process, less the shared memory."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .current import current
from .helper_threads import patch_thread_start
from .patching import FunctionProxy, divert, once
from .process_state import patch_process_state
from .random_patches import patch_random_functions
from .signals import patch_signals
from .thread_count import set_own_thread_count


def on_workers(replacement: Callable[..., Any]) -> Callable[[], Callable[..., Any] | None]:
    """Returns a `choose` for `divert` that picks `replacement` on workers alone."""
    return lambda: None if current.worker_info is None else replacement


def _new_private_storage(cls: Any, size: int, *, device: Any = "cpu") -> Any:
    if current.new_storage and torch.device(device).type == "cpu":
        return current.new_storage(size)
    return cls(size, device=device)


@once
def patch_torch_for_workers() -> None:
    patch_random_functions()
    patch_thread_start()
    patch_process_state()
    patch_signals()
    if hasattr(os, "register_at_fork"):  # the child may become one of torch's own workers
        os.register_at_fork(after_in_child=lambda: setattr(current, "worker_info", None))
    divert(get_worker_info, on_workers(lambda: current.worker_info))
    # default_collate, and the collators that copy its idiom, ask for this inside a worker.
    divert(torch.UntypedStorage._new_shared.__func__, on_workers(_new_private_storage))  # type: ignore[attr-defined]
    setter = FunctionProxy(torch.set_num_threads, on_workers(set_own_thread_count), "torch")
    torch.set_num_threads = setter
