"""Routes forks, fx tracing and changes to the directory or the default dtype through the gate."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.fx

from .current import current
from .gate import Setting, changing, one_fork_at_a_time
from .patching import FunctionProxy, divert, once, replace_everywhere


def _working_directory() -> str | None:
    with suppress(OSError):  # it has been deleted
        return os.getcwd()
    return None


DIRECTORY = Setting("the working directory", _working_directory, os.chdir)
DTYPE = Setting("torch's default dtype", torch.get_default_dtype, torch._C._set_default_dtype)
# While it traces, torch.fx replaces nn.Module's methods for every thread.
TRACING = Setting("nn.Module, by tracing with torch.fx,", lambda: None, lambda _: None)


def set_on_worker(setting: Setting) -> None:
    """Call before a worker changes a setting."""
    current.ticket.own(
        setting,
        f"a sample changes {setting.name}, which the whole process shares. Set it once, before "
        "the loader starts",
    )


def _change(setting: Setting, setter: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if current.ticket is None:
        with changing(setting):
            return setter(*args, **kwargs)
    set_on_worker(setting)
    return setter(*args, **kwargs)


@once
def patch_directory() -> None:
    def proxy(setter: Any) -> FunctionProxy:
        return FunctionProxy(setter, lambda: partial(_change, DIRECTORY, setter), "os")

    setters = filter(None, (getattr(os, name, None) for name in ("chdir", "fchdir")))
    replace_everywhere([(setter, proxy(setter)) for setter in setters])


@once
def patch_fork() -> None:
    def fork_on_worker() -> int:
        with one_fork_at_a_time():
            return fork()

    fork: Any = getattr(os, "fork", None)
    if fork:
        os.fork = FunctionProxy(fork, lambda: current.ticket and fork_on_worker, "os")


@once
def patch_torch_settings() -> None:
    def route(function: Any, setting: Setting) -> None:
        def change(*args: Any, **kwargs: Any) -> Any:
            if setting is DTYPE and args == (torch.get_default_dtype(),):
                return None
            return _change(setting, original, *args, **kwargs)

        original = divert(function, lambda: change)

    route(torch.set_default_dtype, DTYPE)
    route(torch.set_default_tensor_type, DTYPE)
    route(torch.fx.Tracer.trace, TRACING)
