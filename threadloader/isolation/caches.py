"""Gives each worker its own `functools.cache` or `lru_cache`, as fork does.

A result that cannot depend on the worker is still computed only once, in the program's cache, and
each worker takes a copy of it.
"""

import functools
import gc
import re
from collections.abc import Callable
from typing import Any

from . import kinds
from .bytecode import names_in
from .patching import FunctionProxy
from .user_code import is_user_function, wrapped_functions

UNCOPYABLE: Any = object()

_DIFFERS_BY_WORKER = re.compile("worker|rand|rng|seed|shuffle|pid|thread|uuid|temp|tmp", re.I)


def private_cache(shared: Any, function: Any, copy_result: Callable[[Any], Any]) -> Any:
    """A worker's version of the cache `shared`, around its version of the cached function.

    `copy_result` returns UNCOPYABLE for the likes of an open file, which the worker then opens.
    """
    may_share = function is shared.__wrapped__ and not _may_differ_by_worker(function)
    inherited = _entries(shared) if shared.cache_info().currsize else {}
    typed = shared.cache_parameters()["typed"]

    def load(*args: Any, **kwargs: Any) -> Any:
        nonlocal may_share
        if may_share or (inherited and _key(typed, args, kwargs) in inherited):
            result = copy_result(shared(*args, **kwargs))
            if result is not UNCOPYABLE:
                return result
            may_share = False
        return function(*args, **kwargs)

    cache = functools.lru_cache(**shared.cache_parameters())(load)
    return functools.update_wrapper(cache, function)


def _may_differ_by_worker(function: Any) -> bool:
    """Whether a cached function may give each worker another result.

    This is judged by the names that it mentions, and the user's functions that it calls.
    """
    queue = wrapped_functions(function)
    if not queue or queue[0].__code__.co_varnames[:1] == ("self",):  # each has its own `self`
        return True
    for each in queue:
        names = names_in(each.__code__)
        values = [each.__globals__.get(name) for name in names]
        if any(map(_DIFFERS_BY_WORKER.search, names)) or FunctionProxy in map(type, values):
            return True
        called = (inner for value in values for inner in wrapped_functions(value))
        queue += {inner for inner in called if is_user_function(inner) and inner not in queue}
    return False


def _entries(cache: Any) -> dict[Any, Any]:
    """The dict inside a cache. functools offers no way to ask whether a call would be a hit."""
    dicts = [each for each in gc.get_referents(cache) if type(each) is dict]
    return [each for each in dicts if each is not kinds.instance_dict(cache)][-1]


def _key(typed: bool, args: Any, kwargs: Any) -> Any:
    probe = functools.lru_cache(None, typed)(lambda *args, **kwargs: None)
    probe(*args, **kwargs)
    return next(iter(_entries(probe)))
