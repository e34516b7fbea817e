"""`python -m threadloader run`: a script as Python would run it, after install()."""

import multiprocessing
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .installation import install


def run_script(path: str, arguments: Sequence[str]) -> None:
    sys.argv = [path, *arguments]
    if not sys.flags.safe_path:  # `-m` has put the working folder here
        sys.path[0] = str(Path(path).resolve().parent)
    if (home := str(Path(__file__).parents[2])) not in sys.path:
        sys.path.append(home)  # for spawned processes, if this runs from a checkout
    # multiprocessing pickles these settings into every process that it spawns.
    multiprocessing.current_process()._config["threadloader"] = _InstallWhenUnpickled()  # type: ignore[attr-defined]
    runpy.run_path(path, run_name="__main__")


class _InstallWhenUnpickled:
    """Calls install() here and in each spawned process, which is how scripts start ranks."""

    def __init__(self) -> None:
        install()

    def __reduce__(self) -> tuple[Any, ...]:
        return _InstallWhenUnpickled, ()
