"""`python -m threadloader run`: a script as Python would run it, after install()."""

import os
import runpy
import sys
from collections.abc import Sequence

from .installation import install


def run_script(path: str, arguments: Sequence[str]) -> None:
    sys.argv = [path, *arguments]
    if not sys.flags.safe_path:  # `-m` has put the working folder here
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    install()
    runpy.run_path(path, run_name="__main__")
