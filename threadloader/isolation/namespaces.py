"""A worker's own variables of one module, each copied when its code first reads it."""

import builtins
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

from .kinds import MISSING

_IDENTITY = ("__name__", "__package__", "__spec__", "__loader__", "__file__", "__path__", "__doc__")


class Namespace(dict[str, Any]):
    """The builtins of a worker's functions. Python looks here for a name that their globals lack.

    `names` is those globals. It is a plain dict, so that reading a variable again costs nothing.
    """

    def __init__(
        self,
        live: dict[str, Any],
        frozen: dict[str, Any],
        copy: Callable[[str, Any], Any],
        own_builtins: dict[str, Any],
    ) -> None:
        self._live, self._frozen, self._copy = live, frozen, copy
        self._taken: set[str] = set()  # so that a variable which the worker deletes stays deleted
        self._kept_builtins: dict[str, Any] = {}
        self.names = {name: frozen[name] for name in _IDENTITY if name in frozen}
        self.names["__builtins__"] = self
        super().__init__(vars(builtins) | own_builtins, globals=lambda: _Globals(self))
        # The globals that hide a builtin. They have to be copied before any code runs.
        self.shadows = [name for name in self.keys() & frozen.keys() if name not in _IDENTITY]

    def __missing__(self, name: str) -> Any:
        if (value := self.variable(name)) is MISSING:
            raise KeyError(name)
        return value

    def keep_builtins(self, names: Iterable[str]) -> None:
        """Puts these among the globals, where Python finds them much faster."""
        for name in names:
            if name in self and name not in self.names and name not in self._frozen:
                self.names[name] = self._kept_builtins[name] = self[name]

    def variable(self, name: str) -> Any:
        """The worker's value of a global, or MISSING."""
        if name in self.names:
            value = self.names[name]
            return MISSING if self._kept_builtins.get(name, MISSING) is value else value
        original = self._frozen.get(name, MISSING)
        if original is MISSING and isinstance(outer := self._live.get("__builtins__"), Namespace):
            original = outer.variable(name)  # of the worker that has started this one
        elif original is MISSING:
            original = self._live.get(name, MISSING)  # a module imported later, say
        if original is MISSING or name in self._taken:
            return MISSING
        value = self.names.setdefault(name, self._copy(name, original))
        self._taken.add(name)
        return value

    def defined(self) -> list[str]:
        kept = {x for x, value in self._kept_builtins.items() if self.names.get(x) is value}
        present = (self._frozen.keys() - self._taken | self.names.keys()) - kept
        return [name for name in self._frozen | self.names if name in present]

    def close(self) -> None:
        """Drops the copies. A function that outlives its worker reads the program's variables."""
        self._copy, self._frozen = lambda name, value: value, {}
        self._taken.clear()
        self.update(vars(builtins))
        for name in self.shadows:
            del self[name]
        self.shadows = []
        for name in self.names.keys() - {*_IDENTITY, "__builtins__"}:
            self.names.pop(name, None)


class _Globals(MutableMapping[str, Any], dict[str, Any]):  # type: ignore[metaclass, misc]
    """What `globals()` gives. It is a dict so that `eval` and `exec` take it."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        dict.update(self, __builtins__=namespace, __name__=namespace.names.get("__name__"))

    def __getitem__(self, name: str) -> Any:
        if (value := self._namespace.variable(name)) is MISSING:
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self._namespace.names[name] = value

    def __delitem__(self, name: str) -> None:
        self[name]
        del self._namespace.names[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._namespace.defined())

    def __len__(self) -> int:
        return len(self._namespace.defined())

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self}


def module_view(module: types.ModuleType, namespace: Namespace, copy: Callable[[Any], Any]) -> Any:
    """Returns what stands for a module in a worker's variables."""
    view = _ModuleView(namespace.names.get("__name__", ""))
    types.ModuleType.__setattr__(view, "parts", (module, namespace, copy))
    return view


def _parts(view: Any) -> tuple[types.ModuleType, Namespace, Callable[[Any], Any]]:
    return types.ModuleType.__getattribute__(view, "parts")


class _ModuleView(types.ModuleType):
    def __getattribute__(self, name: str) -> Any:
        module, namespace, copy = _parts(self)
        if (value := namespace.variable(name)) is not MISSING:
            return value
        if name == "__dict__":
            return _Globals(namespace)
        if name in vars(module):  # the worker has deleted it
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        value = getattr(module, name)  # a lazy module's, say
        return value if name.startswith("__") else copy(value)

    def __setattr__(self, name: str, value: Any) -> None:
        _parts(self)[1].names[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        _parts(self)[1].names.pop(name, None)

    def __dir__(self) -> list[str]:
        return _parts(self)[1].defined()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _parts(self)[0](*args, **kwargs)  # type: ignore[operator]

    def __repr__(self) -> str:
        return repr(_parts(self)[0])
