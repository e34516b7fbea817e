"""The gate that a worker passes between samples.

It holds workers back while any thread forks or traces a model, while the loop has changed a setting
of the process, and while another worker has the turn.

Ctrl-C can cut the training thread's code short anywhere. So that thread polls, and a worker that
waits looks again by itself in case it was not woken.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any, NamedTuple, NoReturn

from ..interrupts import SafeLock
from ..patching import When, patch
from . import thread_locals
from .current import current
from .stacks import stack_of

_FORK_SECONDS = 2.0  # for which a fork waits for a sample
_FORK_IMPORT_SECONDS = 30.0  # an import holds its lock throughout, and does end
_CHANGE_SECONDS = 60.0  # for which a change of a setting waits
_OWN_CHANGE_SECONDS = 10.0  # a worker's, which may hold a lock that the others wait for
_OVERDUE_SECONDS = 1.0  # the same after a timeout or a Ctrl-C
_MOST_REFUSALS = 100  # that one worker may swallow

_log = logging.getLogger("threadloader")


class IsolationError(RuntimeError):
    """Says that threads cannot give the batches of worker processes, and what to change."""


class TurnsWarning(UserWarning):
    """Says why samples are loaded one at a time, and what to change."""


class Interrupted(BaseException):
    """Unwinds a worker whose pool has stopped. `except Exception` does not catch it."""


class Refusal(BaseException):
    """Unwinds a sample that does what threads cannot. It reaches the loop as an IsolationError."""


class Setting(NamedTuple):
    """Something that the process has only once, such as its working directory."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object]


class Crew:
    """The workers of one iterator. They start no sample while a setting differs from `wanted`."""

    def __init__(self, settings: Iterable[Setting] = ()) -> None:
        self.wanted = {setting: setting.get() for setting in settings}
        self.turns: str | None = None  # why they take turns, with the remedy
        self.failure: str | None = None  # for the loop, from a worker that cannot tell it
        self.differs = self.is_awaited = False
        self.is_overdue = False  # the loop has given up waiting for them
        _gate.crews.add(self)

    def look(self) -> None:
        self.differs = any(setting.get() != value for setting, value in self.wanted.items())

    def raise_failure(self) -> None:
        if self.failure:
            raise IsolationError(self.failure)

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """For the loop while it waits: these workers get their settings back, and their turns."""
        if threading.get_ident() in _gate.pausers.copy().values():
            raise IsolationError("a batch cannot be loaded during torch.fx tracing; load it before")
        outer, loops = current.ticket, {}  # this thread may be a worker of another loader
        was_inside = outer in _gate.busy
        try:
            if was_inside:
                outer.leave()
            self.look()
            if self.differs:
                loops = {s: s.get() for s, value in self.wanted.items() if s.get() != value}
                self._put({setting: self.wanted[setting] for setting in loops})
            self.is_awaited = self.is_overdue = True
            _gate.wake()
            yield
        finally:
            self.is_awaited = False
            seconds = _OVERDUE_SECONDS if self.is_overdue else _CHANGE_SECONDS
            if self.turns:  # the loop may use the same library
                _gate.drain(lambda ticket: ticket.crew is self and ticket.has_turn, seconds)
            self._put(loops, seconds)
            if was_inside:
                outer.enter()

    def _put(self, values: dict[Setting, Any], seconds: float = _CHANGE_SECONDS) -> None:
        for setting, value in values.items():
            with changing(setting, seconds):
                try:
                    setting.set(value)
                except (OSError, TypeError):  # a directory that is gone
                    self.wanted = {s: v for s, v in self.wanted.items() if s is not setting}


class Ticket:
    """One worker's way through the gate. It runs each part of a batch inside `with ticket:`."""

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self.stopping = self.has_turn = False
        self.refusal: str | None = None
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._own: dict[Setting, Any] = {}  # what it has changed, and has only during its turns
        self._outer: dict[Setting, Any] = {}  # their values to put back after this turn
        self._depth = self._refusals = 0

    def __enter__(self) -> None:
        if not self._depth:
            self.enter()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.leave()

    def stop(self) -> None:
        self.stopping = True
        self._wakeups.put(None)

    def between_samples(self) -> None:
        if self.refusal:
            raise Refusal
        crew = self.crew
        is_held = _gate.pausers or crew.differs or crew.turns
        if (
            is_held
            and self._depth
            and not (self.has_turn and self._may_go_on() and self._is_next())
        ):
            self.leave()
            self.enter()

    def enter(self) -> None:
        _gate.busy[self] = object()  # first, so that whoever closes the gate now waits for it
        if _gate.pausers or self.crew.differs or self.crew.turns:
            self._wait()

    def leave(self) -> None:
        while self._outer:
            setting, value = self._outer.popitem()
            self._own[setting] = setting.get()
            setting.set(value)
        _gate.pausers.pop(self, None)
        _gate.busy.pop(self, None)
        self.has_turn = False
        _gate.wake()

    def take_turns(self, cause: str) -> None:
        """Makes the crew run one sample at a time from here on, and only while the loop waits."""
        self.crew.turns = self.crew.turns or cause
        if self in _gate.busy and not self.has_turn and current.ticket is self:
            try:
                _gate.interrupted.add(self)
                self._wait()
            finally:
                _gate.interrupted.discard(self)

    @contextmanager
    def without_turn(self) -> Iterator[None]:
        """For a wait on a lock, which a worker that waits for its turn may be holding."""
        self.leave()
        try:
            yield
        finally:
            _gate.busy[self] = object()
            self.take_turns("")

    def own(self, setting: Setting, cause: str) -> None:
        """Call before changing a setting. The change then holds during this worker's turns."""
        self.take_turns(cause)
        if self.has_turn and setting not in self._outer:
            self._exclude_others()
            self._outer[setting] = setting.get()

    def refuse(self, message: str) -> NoReturn:
        self.refusal = self.refusal or message
        self._refusals += 1
        if self._refusals > _MOST_REFUSALS:  # the dataset tries again whatever is raised
            self.crew.failure = self.refusal
            self.leave()
            threading.Event().wait()
        raise Refusal(message)

    @contextmanager
    def ending(self) -> Iterator[None]:
        """For the worker's end, at which a library that needs turns closes what it has opened."""
        if self.crew.turns:
            deadline = monotonic() + _FORK_SECONDS
            while not self._claim(lambda: monotonic() > deadline or self._is_next()):
                sleep(0.001)
            self.has_turn = True
        try:
            yield
        finally:
            self.leave()

    def _may_go_on(self) -> bool:
        is_paused = any(key is not self for key in _gate.pausers.copy())
        return not (is_paused or self.crew.differs) and (
            self.crew.is_awaited or not self.crew.turns
        )

    def _is_next(self) -> bool:
        """Those that wait in the middle of a sample go first, since they may hold a lock."""
        busy, interrupted = _gate.busy.copy().keys() - {self}, _gate.interrupted.copy()
        if self in interrupted:
            return not any(each.has_turn for each in busy)
        return not any(each.has_turn or each.crew is self.crew for each in busy | interrupted)

    def _claim(self, is_free: Callable[[], bool]) -> bool:
        with _gate.lock:
            _gate.busy[self], self.has_turn = object(), bool(self.crew.turns)
            if is_free():
                return True
            del _gate.busy[self]
            self.has_turn = False
            return False

    def _wait(self) -> None:
        _gate.busy.pop(self, None)
        _gate.wake()
        _gate.waiting.add(self._wakeups)
        try:
            while not self._claim(
                lambda: self._may_go_on() and (not self.crew.turns or self._is_next())
            ):
                if self.stopping:
                    raise Interrupted
                with suppress(Empty):
                    self._wakeups.get(timeout=0.05)
        finally:
            _gate.waiting.discard(self._wakeups)
        if self._own:
            self._exclude_others()
        for setting, value in self._own.items():
            self._outer[setting] = setting.get()
            setting.set(value)

    def _exclude_others(self) -> None:
        _gate.pausers[self] = 0
        _gate.drain(lambda ticket: ticket is not self, _OWN_CHANGE_SECONDS)


class _Gate:
    def __init__(self) -> None:
        self.lock, self.fork_lock = SafeLock(), threading.Lock()
        self.crews: weakref.WeakSet[Crew] = weakref.WeakSet()
        self.busy: dict[Ticket, object] = {}  # those in a sample, each with a token for that stay
        self.interrupted: set[Ticket] = set()  # those in a sample that wait for their first turn
        self.waiting: set[SimpleQueue[None]] = set()
        self.pausers: dict[object, int] = {}  # whatever holds all workers back, with its thread
        self.forking: set[Ticket | None] = set()
        self.stuck: set[object] = set()  # the stays that an earlier fork gave up waiting for

    def wake(self) -> None:
        for wakeups in self.waiting.copy() if self.waiting else ():
            wakeups.put(None)

    def drain(self, matters: Callable[[Ticket], bool], seconds: float) -> list[Ticket]:
        """Waits for these workers to leave their samples. Returns those that have not in time."""
        start = monotonic()
        stays = {ticket: stay for ticket, stay in self.busy.copy().items() if matters(ticket)}
        while True:
            late = [x for x, stay in stays.items() if self.busy.get(x) is stay and matters(x)]
            if not late or (waited := monotonic() - start) > seconds:
                return late
            sleep(min(waited / 8, 0.01))


_gate = _Gate()


@contextmanager
def changing(setting: Setting, seconds: float = _CHANGE_SECONDS) -> Iterator[None]:
    """Within the block, no worker that depends on this setting is inside a sample."""
    key, own = object(), current.ticket
    try:
        _gate.pausers[key] = threading.get_ident()

        def depends(ticket: Ticket) -> bool:
            is_lost = ticket.stopping or ticket.refusal
            return setting in ticket.crew.wanted and not (ticket is own or is_lost)

        for ticket in _gate.drain(depends, seconds):
            ticket.refusal = (
                f"The program changed {setting.name} during a sample that did not end in time. "
                "Workers are threads, and share it. Change it before the loader starts."
            )
        yield
    finally:
        try:
            for crew in list(_gate.crews):
                crew.look()
        finally:
            _gate.pausers.pop(key, None)
            _gate.wake()


def _before_fork() -> None:
    """A child inherits every lock as it is, without the thread that would release it."""
    _gate.pausers["fork", threading.get_ident()] = 0
    _gate.forking.add(current.ticket)
    deadline = monotonic() + _FORK_IMPORT_SECONDS
    while _a_worker_is_importing() and monotonic() < deadline:
        sleep(0.01)

    def matters(ticket: Ticket) -> bool:
        return ticket not in _gate.forking and _gate.busy.get(ticket) not in _gate.stuck

    if late := _gate.drain(matters, _FORK_SECONDS):
        _gate.stuck = set(_gate.busy.copy().values())
        _log.warning(
            "Forking while %d DataLoader worker(s) are still inside a sample. If one holds a lock "
            "that the child needs, the child will hang.",
            len(late),
        )
    if _workers():
        thread_locals.hold()


@contextmanager
def one_fork_at_a_time() -> Iterator[None]:
    """For a worker. Libraries' own hooks for a fork do not expect a second one meanwhile."""
    _gate.forking.add(current.ticket)
    try:
        with _gate.fork_lock:
            yield
    finally:
        _gate.forking.discard(current.ticket)


def _after_fork() -> None:
    thread_locals.release()
    _gate.forking.discard(current.ticket)
    _gate.pausers.pop(("fork", threading.get_ident()), None)
    _gate.wake()


def _in_child() -> None:
    thread_locals.keep_for_ever()
    _gate.__init__()  # type: ignore[misc]
    current.ticket = None


def _workers() -> list[threading.Thread]:
    return [each for each in threading.enumerate() if each.name.startswith("threadloader-")]


def _a_worker_is_importing() -> bool:
    stacks = map(stack_of, _workers())
    return any(frame.f_code.co_name == "_find_and_load" for stack in stacks for frame, _ in stack)


@patch("os", When.THREADS, [], without="a forked child could hang")
def _register_fork_hooks(_: Any) -> None:
    """Fork hooks pause the workers between samples, since a child inherits every lock as it is."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child
        )
