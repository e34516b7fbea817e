"""Routes forks, fx tracing and changes to the directory or the default dtype through the gate."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.fx

from ..patching import FunctionProxy, When, divert, patch, replace_everywhere
from .current import current
from .gate import Setting, changing, one_fork_at_a_time


def _working_directory() -> str | None:
    with suppress(OSError):  # it has been deleted
        return os.getcwd()
    return None


DIRECTORY = Setting("the working directory", _working_directory, os.chdir)
DTYPE = Setting(
    "torch's default dtype", torch.get_default_dtype, lambda x: torch._C._set_default_dtype(x)
)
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


@patch("os", When.GATE, ["chdir"], without="samples would see the loop's directory")
def _gate_the_directory(_: Any) -> None:
    """It and `fchdir` change the whole process, and so pass the gate."""

    def proxy(setter: Any) -> FunctionProxy:
        return FunctionProxy(setter, lambda: partial(_change, DIRECTORY, setter), "os")

    setters = filter(None, (getattr(os, name, None) for name in ("chdir", "fchdir")))
    replace_everywhere([(setter, proxy(setter)) for setter in setters])


@patch("os", When.WORKERS, [], without="a forked child could hang")
def _gate_forks(_: Any) -> None:
    """`fork` on a worker waits for any other fork."""

    def fork_on_worker() -> int:
        with one_fork_at_a_time():
            return fork()

    fork: Any = getattr(os, "fork", None)
    if fork:
        os.fork = FunctionProxy(fork, lambda: current.ticket and fork_on_worker, "os")


@patch(
    "torch",
    When.WORKERS,
    ["set_default_dtype", "set_default_tensor_type", "fx.Tracer.trace"],
    needs=["_C._set_default_dtype"],
    without="samples would see the loop's settings",
)
def _gate_torchs_settings(_: Any) -> None:
    """They change the whole process, and so pass the gate."""

    def route(function: Any, setting: Setting) -> None:
        def change(*args: Any, **kwargs: Any) -> Any:
            if setting is DTYPE and args == (torch.get_default_dtype(),):
                return None
            return _change(setting, original, *args, **kwargs)

        original = divert(function, lambda: change)

    route(torch.set_default_dtype, DTYPE)
    route(torch.set_default_tensor_type, DTYPE)
    route(torch.fx.Tracer.trace, TRACING)
