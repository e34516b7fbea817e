"""Gives each worker its own standard streams, warning filters, environment and event loop.

Python has one of each for the whole process. Context managers that swap them would, on a worker,
silence the training thread, and two that overlap would restore each other's values for good.
"""

import contextlib
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from ..interrupts import SafeLock
from ..patching import When, divert, patch, set_module_property
from .current import current

_STREAMS = ("stdout", "stderr")
_WARNING_SETTINGS = ("filters", "showwarning", "_showwarnmsg_impl")

_lock = SafeLock()


def _on_workers(replacement: Callable[..., Any]) -> Callable[[], Callable[..., Any] | None]:
    return lambda: None if current.overrides is None else replacement


def release_process_state(overrides: dict[Any, Any]) -> None:
    """Undoes what a worker has left behind."""
    for name in _STREAMS:
        _redirect(overrides, name, _NOT_REDIRECTED)
    loop = overrides.pop("event loop", None)
    if loop and not loop.is_running():
        loop.close()


# ---- stdout and stderr

_NOT_REDIRECTED: Any = object()


class _Router:
    """Stands in for `sys.stdout` or `sys.stderr` while any worker has redirected it."""

    def __init__(self, name: str, shared: Any) -> None:
        vars(self).update(_name=name, _shared=shared)

    def __getattr__(self, attribute: str) -> Any:
        stream = (current.overrides or {}).get(self._name, self._shared)
        if stream is None and attribute in ("write", "flush"):  # print() allows for None
            return lambda *text: None
        return getattr(stream, attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        setattr((current.overrides or {}).get(self._name, self._shared), attribute, value)


_redirecting = dict.fromkeys(_STREAMS, 0)  # how many workers are
# Before Python 3.12, print() crashes if its stream is freed meanwhile. So routers are reused.
_routers: dict[str, list[_Router]] = {name: [] for name in _STREAMS}


def _shared_stream(name: str) -> Any:
    stream = getattr(sys, name)
    return stream._shared if type(stream) is _Router else stream


def _redirect(overrides: dict[Any, Any], name: str, stream: Any) -> None:
    with _lock:
        _redirecting[name] -= name in overrides
        if stream is _NOT_REDIRECTED or type(stream) is _Router or stream is _shared_stream(name):
            overrides.pop(name, None)
        else:
            overrides[name] = stream
        _redirecting[name] += name in overrides
        installed = getattr(sys, name)
        if not _redirecting[name] and type(installed) is _Router:
            setattr(sys, name, installed._shared)
        elif _redirecting[name] and type(installed) is not _Router:
            routers = _routers[name]
            if not routers or routers[-1]._shared is not installed:
                routers[:] = *routers[-7:], _Router(name, installed)
            setattr(sys, name, routers[-1])


@patch(
    "contextlib",
    When.WORKERS,
    ["redirect_stdout", "redirect_stderr"],
    needs=["_RedirectStream.__enter__:_old_targets"],
    without="a worker would silence the loop",
)
def _divert_redirection(module: Any) -> None:
    """While a worker redirects a stream, that is a proxy which routes by thread."""
    divert(module._RedirectStream.__enter__, _on_workers(_enter_redirect))
    divert(module._RedirectStream.__exit__, _on_workers(_exit_redirect))


def _enter_redirect(manager: Any) -> Any:
    assert current.overrides is not None
    manager._old_targets.append(current.overrides.get(manager._stream, _NOT_REDIRECTED))
    _redirect(current.overrides, manager._stream, manager._new_target)
    return manager._new_target


def _exit_redirect(manager: Any, *exception: Any) -> None:
    assert current.overrides is not None
    _redirect(current.overrides, manager._stream, manager._old_targets.pop())


def assign_stream(name: str, stream: Any) -> None:
    """What `sys.stdout = stream` does on a worker."""
    assert current.overrides is not None
    _redirect(current.overrides, name, stream)


def own_stream(stream: Any) -> Any:
    """What a worker's code gets for `sys.stdout`, so that it can put that back later."""
    if type(stream) is not _Router:
        return stream
    return (current.overrides or {}).get(stream._name, stream._shared)


# ---- Warning filters


@patch(
    "warnings",
    When.WORKERS,
    ["catch_warnings", "_add_filter", "resetwarnings", "_showwarnmsg"],
    needs=["_filters_mutated", "_showwarning_orig", "_showwarnmsg_impl"],
    without="a worker would silence the loop",
)
def _divert_warnings(module: Any) -> None:
    """A worker has its own filters and handlers."""
    if getattr(sys.flags, "context_aware_warnings", False):  # then Python does this itself
        return
    enter = module.catch_warnings.__enter__

    def enter_on_worker(manager: Any) -> Any:
        _make_settings_per_worker()
        return enter.__wrapped__(manager)

    divert(enter, _on_workers(enter_on_worker))
    divert(module._add_filter, _on_workers(_add_filter))
    divert(module.resetwarnings, _on_workers(lambda: _set_filters([])))
    divert(module._showwarnmsg, _on_workers(_show_warning))


def _make_settings_per_worker() -> None:
    with _lock:
        if not hasattr(type(warnings), _WARNING_SETTINGS[-1]):
            for name in _WARNING_SETTINGS:
                _make_per_worker(name)


def _make_per_worker(name: str) -> None:
    shared = vars(warnings)

    def assign(value: Any) -> None:
        if current.overrides is None:
            shared[name] = value
        elif value is shared[name]:
            current.overrides.pop(name, None)
        else:
            current.overrides[name] = value

    set_module_property(
        warnings, name, lambda: (current.overrides or {}).get(name, shared[name]), assign
    )


def _set_filters(filters: list[Any]) -> None:
    _make_settings_per_worker()
    module: Any = warnings
    module.filters = filters
    module._filters_mutated()


def _add_filter(*item: Any, append: bool) -> None:
    others = [each for each in warnings.filters if each != item]
    if not append:
        _set_filters([item, *others])
    elif item not in warnings.filters:
        _set_filters([*others, item])


def _show_warning(message: Any) -> None:
    module: Any = warnings
    if module.showwarning is module._showwarning_orig:
        module._showwarnmsg_impl(message)
    else:
        fields = ("message", "category", "filename", "lineno", "file", "line")
        module.showwarning(*(getattr(message, name) for name in fields))


def own_warning_filters() -> contextlib.AbstractContextManager[Any]:
    """The context for a worker's life. Where filters belong to a context, it needs its own."""
    is_contextual = getattr(sys.flags, "context_aware_warnings", False)
    return warnings.catch_warnings() if is_contextual else contextlib.nullcontext()


# ---- os.environ


def new_overrides() -> dict[Any, Any]:
    return {"environ": os.environ._data.copy()}  # type: ignore[attr-defined]


@patch(
    "os",
    When.WORKERS,
    ["environ", "subprocess.Popen"],
    needs=["environ._data", "environ.encodekey"],
    without="a worker would change the loop's environment",
)
def _divert_environment(_: Any) -> None:
    """A worker has its own environment, which its subprocesses inherit."""
    kind: Any = type(os.environ)
    shared = os.environ._data  # type: ignore[attr-defined]

    def data(environ: Any) -> Any:
        own = vars(environ)["_data"]
        return current.overrides["environ"] if current.overrides and own is shared else own

    def assign(environ: Any, key: Any, value: Any) -> None:
        environ._data[environ.encodekey(key)] = environ.encodevalue(value)

    def delete(environ: Any, key: Any) -> None:
        if environ._data.pop(environ.encodekey(key), None) is None:
            raise KeyError(key)

    def start(process: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) < 11 and kwargs.get("env") is None:
            kwargs["env"] = dict(os.environ)
        popen(process, *args, **kwargs)

    kind._data = property(data, lambda environ, value: vars(environ).update(_data=value))
    divert(kind.__setitem__, _on_workers(assign))
    divert(kind.__delitem__, _on_workers(delete))
    popen = divert(subprocess.Popen.__init__, _on_workers(start))


# ---- asyncio


@patch("asyncio", When.WORKERS, ["get_event_loop"], without="it would raise on a worker")
def _divert_event_loop(module: Any) -> None:
    """asyncio makes a loop on demand only for the main thread, which a forked worker is."""
    policy = getattr(module.events, "BaseDefaultEventLoopPolicy", None)
    if policy:  # from Python 3.14 on, the main thread is not given a loop either
        divert(policy.get_event_loop, _on_workers(_get_event_loop))


def _get_event_loop(policy: Any) -> Any:
    """Returns the thread's event loop, and makes one on a worker that has none."""
    assert current.overrides is not None
    is_worker = not hasattr(threading.current_thread(), "started_by_worker")
    if is_worker and policy._local._loop is None and not policy._local._set_called:
        if "event loop" not in current.overrides:
            current.overrides["event loop"] = policy.new_event_loop()
        policy.set_event_loop(current.overrides["event loop"])
    return type(policy).get_event_loop.__wrapped__(policy)
