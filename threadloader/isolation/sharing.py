"""`shared`: what the program has declared to be one for all workers."""

import sys
import types
from typing import Any, TypeVar

from . import libraries
from .kinds import ATOMS

T = TypeVar("T")

objects: dict[int, Any] = {}  # by id. Lists and dicts take no weak references.


def shared(value: T) -> T:
    """Declares that all workers and the training loop may use `value` at once, and returns it.

    An object or a class is then never copied, so everyone sees everyone's changes to it. A module,
    or its name, is taken to be thread-safe with all that is below it: its variables are not copied.
    Neither makes workers take turns. It holds for the workers that start afterwards.
    """
    name = value.__name__ if isinstance(value, types.ModuleType) else value
    if isinstance(name, str):
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"shared() takes a package by the name that imports it, got {name!r}")
        libraries.declared.add(name)
    elif type(value) in ATOMS:
        raise TypeError(
            f"shared() needs an object that can change, got {value!r}. Keep the value in a list or "
            "a dict, and share that."
        )
    else:
        objects[id(value)] = value
    return value


def forget_unused() -> None:
    """Lets go of the objects that nothing else refers to."""
    for key in list(objects):
        if sys.getrefcount(objects.get(key)) == 2:  # the dict's, and the argument
            del objects[key]
