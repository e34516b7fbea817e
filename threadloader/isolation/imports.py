"""Imports on a worker. A new module is loaded once, into the program, and then copied as any is."""

import builtins
import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from .current import current
from .generators import is_generator, is_unseeded, reseed
from .states import Flat, Structure

_imported_by_workers: set[str] = set()


class Imports:
    def __init__(self, program: Any) -> None:
        self._program = program
        self._applied = 0  # of the snapshot's additions

    def import_statement(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        load = partial(builtins.__import__, name, globals, locals, fromlist, level)
        package = (globals or {}).get("__package__") or "" if level else ""
        full = ".".join(filter(None, [package.rsplit(".", level - 1)[0] if level else "", name]))
        module = sys.modules.get(full)
        is_loaded = module and not getattr(
            getattr(module, "__spec__", None), "_initializing", False
        )
        if is_loaded and not (
            fromlist and hasattr(module, "__path__") and _lacks(module, fromlist)
        ):
            return self.view(load())
        return self.run(load)

    def run(self, load: Callable[[], Any]) -> Any:
        """Runs an import as the program, and not as the worker."""
        snapshot, before = self._program.snapshot, set(sys.modules)
        states = (each for each in snapshot.states.values() if type(each) in (Flat, Structure))
        tables = [x.original for x in states if type(x.original) in (dict, list)]
        sizes = list(map(len, tables))
        outer, current.program = current.program, None
        try:
            module = load()
        finally:
            current.program = outer
            if new := sys.modules.keys() - before:
                _imported_by_workers.update(new)
                snapshot.additions += _additions(tables, sizes)
        return self.view(module)

    def view(self, module: Any) -> Any:
        """Also gives the worker what imports have put into registries, as its own import would."""
        program = self._program
        for table, added in program.snapshot.additions[self._applied :]:
            self._applied += 1
            own = program[table]
            if isinstance(own, dict):
                own.update(
                    {program[key]: program[x] for key, x in added if program[key] not in own}
                )
            else:
                own += [each for each in map(program.__getitem__, added) if each not in own]
        return program[module]

    def reseed_if_new(self, module: str, value: Any) -> None:
        """Each process that imports a module makes an unseeded generator in it anew."""
        if module in _imported_by_workers and is_generator(value) and is_unseeded(value):
            reseed(value, int.from_bytes(os.urandom(7)))


def _lacks(module: Any, names: Any) -> bool:
    return any(name not in vars(module) for name in names)


def _additions(tables: list[Any], sizes: list[int]) -> list[tuple[Any, list[Any]]]:
    grown = ((x, size) for x, size in zip(tables, sizes, strict=True) if len(x) > size)
    return [(x, list(islice(x.items() if type(x) is dict else x, size, None))) for x, size in grown]
