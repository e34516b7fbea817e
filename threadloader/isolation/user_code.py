"""Tells the program's own code from that of installed libraries."""

import sys
import sysconfig
import types
from functools import cached_property
from pathlib import Path
from typing import Any

from .kinds import CACHE

_LIBRARY_FOLDERS = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    str(Path(__file__).parents[1] / "_")[:-1],  # with a trailing separator
    "<frozen ",
)


def is_user_file(file: Any) -> bool:
    return not (file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file)


def is_user_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_user_file(value.__code__.co_filename)


def is_user_module(value: Any) -> bool:
    if not issubclass(type(value), types.ModuleType):
        return False
    # Not vars(): that would wake a lazily loaded module.
    names = types.ModuleType.__getattribute__(value, "__dict__")
    file = names.get("__file__")
    return is_user_file(file) if isinstance(file, str) else names.get("__name__") == "__main__"


def is_user_class(value: Any) -> bool:
    if not issubclass(type(value), type):
        return False
    if module := sys.modules.get(str(value.__module__)):
        return is_user_module(module)
    return any(map(is_user_function, vars(value).values()))  # made by exec or runpy


def leads_to_user_code(member: Any) -> bool:
    """Whether it is a function of the user's, perhaps inside a library's decorators."""
    functions = wrapped_functions(member)
    if any(map(is_user_function, functions)):
        return True
    return any(leads_to_user_code(vars(each).get("__wrapped__")) for each in functions)


def wrapped_functions(member: Any) -> list[types.FunctionType]:
    """The functions inside a method, a property or a functools cache."""
    kind = type(member)
    if kind in (staticmethod, classmethod, CACHE):
        return wrapped_functions(member.__wrapped__)
    if kind is property:
        return [*wrapped_functions(member.fget), *wrapped_functions(member.fset)]
    if kind is cached_property:
        return wrapped_functions(member.func)
    return [member] if kind is types.FunctionType else []
