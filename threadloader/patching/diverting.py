"""Ways to make a library's function act differently on a worker, however it was imported."""

import importlib
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, update_wrapper
from typing import Any

from ..interrupts import SafeLock

Choose = Callable[[], Callable[..., Any] | None]  # the worker's version, or None elsewhere


_DIVERTED = "return (_choose() or _original)(*args, **kwargs)"

patch_lock = SafeLock()


def divert(function: Any, choose: Choose) -> Callable[..., Any]:
    """Makes a Python function call what `choose()` returns, or its own code if that is None.

    The function is changed in place, so every reference to it follows. Returns one with its code.
    """
    return replace_code(function, _DIVERTED, _choose=choose)


def replace_code(function: Any, body: str, **names: Any) -> Callable[..., Any]:
    """Gives a function a body of one line, which sees `args`, `kwargs`, `_original` and `names`."""
    function = inspect.unwrap(function)  # importing torch._dynamo wraps some
    code, cells = function.__code__, function.__closure__
    original = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, cells
    )
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    function.__kwdefaults__ = {**names, "_original": original}
    function.__code__ = _trampoline(len(cells or ()), body, *names).replace(
        co_name=function.__name__
    )
    function.__wrapped__ = original  # for inspect
    return original


def diverted(function: types.FunctionType, choose: Choose) -> Any:
    """The same as a new function, with the globals and closure that torch.jit.script looks up."""
    code, cells = function.__code__, function.__closure__
    names: dict[str, Any] = {"co_name": code.co_name, "co_freevars": code.co_freevars}
    twin: Any = types.FunctionType(
        _trampoline(len(cells or ()), _DIVERTED, "_choose").replace(**names),
        function.__globals__,
        closure=cells,
    )
    twin.__kwdefaults__ = {"_choose": choose, "_original": function}
    return update_wrapper(twin, function)


@cache
def _trampoline(cells: int, call_through_threadloader: str, *parameters: str) -> types.CodeType:
    """Code with that line for a body. It must fit the closure of the function it enters."""
    variables = ", ".join(f"cell{number}" for number in range(cells))
    padding = "\n" * sys._getframe().f_lineno  # so that a traceback shows the lines below
    source = f"""{padding}def outer({variables}):
        def trampoline(*args, {", ".join(parameters)}, _original, **kwargs):
            {call_through_threadloader}
            [{variables}]
        return trampoline"""
    names: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), names)
    return names["outer"](*range(cells)).__code__


class _ModuleWithProperties(types.ModuleType):
    def __getattr__(self, name: str) -> Any:  # without it, Python 3.14 comes to skip the properties
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


def set_module_property(
    module: types.ModuleType, name: str, get: Callable[[], Any], assign: Callable[[Any], None]
) -> None:
    """Makes `module.name` a property. The module's own functions still see its plain global."""
    with patch_lock:
        if not isinstance(module, _ModuleWithProperties):
            bases = (type(module),) if type(module) is not types.ModuleType else ()
            module.__class__ = type("module", (*bases, _ModuleWithProperties), {})
        accessors = (
            lambda _: get(),
            lambda _, value: assign(value),
            lambda _: vars(module).pop(name),
        )
        setattr(type(module), name, property(*accessors))


class FunctionProxy:
    """Does for a compiled function what `divert` does. It compares and pickles as the original."""

    def __init__(self, original: Callable[..., Any], choose: Choose, home: str) -> None:
        self.__wrapped__ = original
        self.__doc__ = original.__doc__
        self.__module__ = getattr(original, "__module__", None) or home
        self._torchdynamo_inline = original  # torch.compile traces this instead
        self._choose = choose
        self._home = home

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._choose() or self.__wrapped__)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __deepcopy__(self, memo: Any) -> "FunctionProxy":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # By name, so that the pickle loads in a program without threadloader.
        return pkgutil.resolve_name, (f"{self._home}:{self.__wrapped__.__name__}",)


# By the id of what they replace. Each holds its original, so the ids stay valid.
_proxies: dict[int, Any] = {}


def proxy_for(value: Any) -> Any:
    return _proxies.get(id(value), value)


def replace_everywhere(replacements: Iterable[tuple[Any, Any]]) -> None:
    """Replaces each original by its proxy in all modules, also after `from x import y`."""
    _proxies.update({id(original): proxy for original, proxy in replacements})
    originals = _proxies.keys()
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            # Not vars(): that would wake a lazily loaded module.
            names = types.ModuleType.__getattribute__(module, "__dict__")
            if not originals.isdisjoint(map(id, list(names.values()))):
                rebind_names(names)


def rebind_names(names: dict[str, Any]) -> None:
    for name, value in list(names.items()):
        if id(value) in _proxies:
            names[name] = _proxies[id(value)]


def rebind_in_class(kind: type) -> None:
    """Replaces originals by proxies in a class's attributes and methods."""
    for name, value in list(vars(kind).items()):
        held = value.__func__ if type(value) in (staticmethod, classmethod) else value
        if type(held) is types.FunctionType and id(held) not in _proxies:
            rebind_in_function(held)
        elif id(held) in _proxies and type(value) is not classmethod:
            with suppress(TypeError, AttributeError):
                setattr(kind, name, staticmethod(_proxies[id(held)]))


def rebind_in_function(function: types.FunctionType) -> None:
    """Replaces originals by proxies in a function's defaults, closure and globals."""
    if any(id(value) in _proxies for value in function.__defaults__ or ()):
        function.__defaults__ = tuple(map(proxy_for, function.__defaults__ or ()))
    rebind_names(function.__kwdefaults__ or {})
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            if id(cell.cell_contents) in _proxies:
                cell.cell_contents = _proxies[id(cell.cell_contents)]
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if getattr(module, "__dict__", None) is not function.__globals__:  # made by exec or runpy
        rebind_names(function.__globals__)
