"""The registry of every change to another library. docs/patches.md is made from it.

A patch is applied once, when its occasion has come and its module is imported, in either order.
"""

import importlib
import inspect
import platform
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import cache
from operator import attrgetter
from typing import Any

from wrapt import register_post_import_hook

from .diverting import patch_lock


class When(Flag):
    """The occasions for patches."""

    LOADER = auto()  # a loader of ours is made
    INSTALL = auto()
    THREADS = auto()  # the first worker starts
    GATE = auto()  # workers start, unless isolation="none"
    WORKERS = auto()  # isolated workers start that run the user's code
    DRAWS = auto()  # `seed=` is used, or a plan is tried
    IMAGES = auto()  # the user's code is about to run with deferred images
    CACHE = auto()  # the same, with a cache


class Loss(Enum):
    """What follows when a patch cannot be applied."""

    SPEED = "falls back"
    FEATURE = "warns"
    CORRECTNESS = "raises"


class PatchError(RuntimeError):
    """A library lacks what a patch needs, and batches could be wrong without it."""


@dataclass(eq=False)
class Patch:
    apply: Callable[[Any], object]  # takes the module. Its docstring says why the patch exists.
    module: str
    when: When
    changes: Sequence[str]
    needs: Sequence[str]
    loss: Loss
    without: str
    matters_to: Callable[[Any], object] | None
    repeats: bool

    is_applied = is_awaited = False
    problem: str | None = None

    def require(self) -> None:
        if self.problem:
            raise PatchError(self.problem)

    def arm(self) -> None:
        """Applies it now, or when its module has been imported."""
        if sys.modules.get(self.module):
            importlib.import_module(self.module)  # which waits, if another thread is importing it
        with patch_lock:
            if self.repeats or not self.is_awaited:
                register_post_import_hook(self._apply, self.module)
                self.is_awaited = True

    def _apply(self, module: Any) -> None:
        missing = [name for name in (*self.changes, *self.needs) if not _has(module, name)]
        try:
            if missing:
                raise AttributeError(f"it has no {', '.join(x.split(':')[-1] for x in missing)}")
            with patch_lock:
                self.apply(module)
            self.is_applied = True
        except Exception as error:
            self.problem = (
                f"threadloader cannot patch {self.module} of {_version_of(self.module)}: {error}. "
                f"Without that, {self.without}. docs/installing.md lists the tested versions."
            )
            if self.loss is Loss.FEATURE:
                warnings.warn(self.problem, stacklevel=1)


PATCHES: list[Patch] = []


def patch(
    module: str,
    when: When,
    changes: Sequence[str],
    *,
    needs: Sequence[str] = (),
    loss: Loss = Loss.CORRECTNESS,
    without: str = "",
    matters_to: Callable[[Any], object] | None = None,
    repeats: bool = False,
) -> Callable[[Callable[[Any], object]], Patch]:
    """Declares a patch: a function that takes the module, and whose docstring gives the reason.

    Args:
        changes: the names that it changes, relative to `module`.
        needs: other names that it relies on, also in other modules. "Class.method:name" stands
            for an attribute of instances, which that method must mention.
        without: what happens without it, as a clause.
        matters_to: given an epoch's settings, says whether its absence is an error for them.
            Without this, it is one on every occasion.
        repeats: it is applied at each occasion, and not only at the first.
    """

    def declare(apply: Callable[[Any], object]) -> Patch:
        PATCHES.append(
            Patch(apply, module, when, changes, needs, loss, without, matters_to, repeats)
        )
        _patches_for.cache_clear()
        return PATCHES[-1]

    return declare


@cache
def _patches_for(when: When) -> list[Patch]:
    return [each for each in PATCHES if each.when & when]


def activate(when: When) -> None:
    """Applies the patches for an occasion. Raises if one that correctness needs has failed."""
    for each in _patches_for(when):
        if each.repeats or not each.is_awaited:
            each.arm()
        if each.problem and each.loss is Loss.CORRECTNESS and not each.matters_to:
            each.require()


def require_patches_for(settings: Any) -> None:
    for each in PATCHES:
        if each.problem and each.matters_to and each.matters_to(settings):
            each.require()


def _has(module: Any, name: str) -> bool:
    path, _, attribute = name.partition(":")
    first, _, rest = path.partition(".")
    try:
        if not hasattr(module, first) and first in sys.modules and rest:
            module, path = sys.modules[first], rest
        found = attrgetter(path)(module)
        return not attribute or attribute in inspect.unwrap(found).__code__.co_names
    except AttributeError:
        return False


def _version_of(module: str) -> str:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return f"Python {platform.python_version()}"
    return f"{package} {getattr(sys.modules.get(package), '__version__', '(unknown version)')}"
