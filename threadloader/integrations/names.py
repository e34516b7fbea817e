"""Checks that a library has the private names which a patch relies on."""

import inspect
import warnings
from collections.abc import Iterable
from operator import attrgetter
from types import ModuleType


def has_names(module: ModuleType, names: Iterable[str], otherwise: str) -> bool:
    """Warns, with the consequence `otherwise`, unless `module` has all of them.

    "Class.method:name" stands for an attribute of instances, which that method must mention.
    """
    missing = [name for name in names if not _has(module, *name.split(":"))]
    if missing:
        listed = ", ".join(name.rpartition(":")[2] for name in missing)
        warnings.warn(
            f"threadloader skips a patch, since this version of {module.__name__} has no "
            f"{listed}. So {otherwise}. docs/frameworks.md lists the versions that work.",
            stacklevel=2,
        )
    return not missing


def _has(module: ModuleType, path: str, attribute: str | None = None) -> bool:
    try:
        found = attrgetter(path)(module)
        return attribute is None or attribute in inspect.unwrap(found).__code__.co_names
    except AttributeError:
        return False
