"""Makes torch treat a worker thread as it treats a worker process, less the shared memory."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ..patching import FunctionProxy, Loss, When, divert, patch
from .current import current
from .thread_count import set_own_thread_count


def on_workers(replacement: Callable[..., Any]) -> Callable[[], Callable[..., Any] | None]:
    """Returns a `choose` for `divert` that picks `replacement` on workers alone."""
    return lambda: None if current.worker_info is None else replacement


def _new_private_storage(cls: Any, size: int, *, device: Any = "cpu") -> Any:
    if current.new_storage and torch.device(device).type == "cpu":
        return current.new_storage(size)
    return cls(size, device=device)


@patch(
    "torch.utils.data",
    When.WORKERS,
    ["get_worker_info"],
    needs=["_utils.worker.WorkerInfo", "_utils.worker._generate_state"],
    without="every worker would read a whole stream",
)
def _divert_worker_info(_: Any) -> None:
    """torch has one answer for the whole process."""
    if hasattr(os, "register_at_fork"):  # the child may become one of torch's own workers
        os.register_at_fork(after_in_child=lambda: setattr(current, "worker_info", None))
    divert(get_worker_info, on_workers(lambda: current.worker_info))


@patch("torch", When.WORKERS, ["UntypedStorage._new_shared"], without="batches would fill /dev/shm")
def _divert_shared_memory(torch: Any) -> None:
    """`default_collate` asks for shared memory wherever there is worker info. It gets ordinary or
    pinned memory."""
    divert(torch.UntypedStorage._new_shared.__func__, on_workers(_new_private_storage))


@patch("torch", When.WORKERS, ["set_num_threads"], loss=Loss.SPEED)
def _divert_thread_count(torch: Any) -> None:
    """On a worker it sets that worker's own count."""
    setter = on_workers(set_own_thread_count)
    torch.set_num_threads = FunctionProxy(torch.set_num_threads, setter, "torch")
