"""`threadloader run`: a program as Python would run it, after install()."""

import builtins
import io
import multiprocessing
import os
import pkgutil
import runpy
import shutil
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from ..integrations.installation import Installation
from .run_report import Report

Program = Callable[[], object]


def find_program(words: Sequence[str]) -> Program | None:
    """Finds what `SCRIPT ...`, `-m MODULE ...` or `COMMAND ...` stands for."""
    name, *arguments = words or [""]
    if name == "-m":
        return partial(_run_module, *arguments) if arguments else None
    if os.path.isfile(name) or name and Path(name, "__main__.py").is_file():
        return partial(_run_path, name, *arguments)
    folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
    if (path := shutil.which(name, path=os.pathsep.join(folders))) and _is_python(path):
        return partial(_run_path, path, *arguments)
    for entry in entry_points(group="console_scripts", name=name):
        return partial(_run_entry_point, entry, *arguments)
    return None


def run(program: Program, workers: Any, options: dict[str, Any], report: bool) -> None:
    if (home := str(Path(__file__).parents[2])) not in sys.path[1:]:
        sys.path.append(home)  # for spawned processes, if this runs from a checkout
    # multiprocessing pickles these settings into every process that it spawns.
    settings = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    settings["threadloader"] = _InstallWhenUnpickled(workers, options, report)
    program()


class _InstallWhenUnpickled:
    """Calls install() here and in each spawned process, which is how scripts start ranks."""

    def __init__(self, workers: Any, options: dict[str, Any], report: bool) -> None:
        self._arguments = workers, options, report
        Installation(workers, options, Report().add if report else None).apply()

    def __reduce__(self) -> tuple[Any, ...]:
        return _InstallWhenUnpickled, self._arguments


def _is_python(path: str) -> bool:
    """Whether a command is a script for Python, or on Windows a launcher with one inside."""
    with open(path, "rb") as file:
        first = file.readline(1024)
    return first.startswith(b"#!") and b"python" in first or zipfile.is_zipfile(path)


def _start(argv: list[str], folder: str) -> dict[str, Any]:
    """Returns the globals of a new `__main__`, which stays: exit handlers may pickle from it."""
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path[0] = folder
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)


def _run_module(name: str, *arguments: str) -> None:
    _start(["-m", *arguments], os.getcwd())
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # what `python -m` calls


def _run_path(path: str, *arguments: str) -> None:
    # Python normalises a script's path only on Windows.
    full = os.path.abspath(path) if os.name == "nt" else os.path.join(os.getcwd(), path)
    if os.path.isdir(full) or zipfile.is_zipfile(full):
        _start([path, *arguments], full)
        if sys.flags.safe_path:
            sys.path.insert(0, full)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    names = _start([path, *arguments], os.path.dirname(os.path.realpath(full)))
    names.update(__file__=full, __cached__=None, __loader__=SourceFileLoader("__main__", full))
    source = Path(full).read_bytes()
    code = pkgutil.read_code(io.BytesIO(source))  # None unless it is compiled
    exec(code or compile(source, full, "exec", dont_inherit=True), names)


def _run_entry_point(entry: Any, *arguments: str) -> None:
    _start([entry.name, *arguments], sysconfig.get_path("scripts"))
    sys.exit(entry.load()())
