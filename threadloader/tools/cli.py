"""`threadloader COMMAND`, or `python -m threadloader COMMAND`: arguments in, a status out.

Each command imports what it needs when it runs, so that none pays for another's imports.
"""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import __version__
from ..cache.sizes import check_size
from ..images import kernel

PROGRAM = "threadloader"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        if arguments.run is _run:  # the program's own, which ends as under Python
            raise
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=PROGRAM)
    state = f", with the native kernel ({kernel.INSTRUCTION_SET})"
    version = f"{PROGRAM} {__version__}" + (f". {kernel.MISSING}" if kernel.MISSING else state)
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    add = command("bench", _bench, "measure this loader beside torch's").add_argument
    folder = "images in one subfolder per class (default: generated photos like ImageNet's)"
    add("folder", nargs="?", type=Path, metavar="FOLDER", help=folder)
    add("--workers", type=_count, help="workers for each loader (default: one per CPU, at most 8)")
    add("--batch-size", type=_count, default=64, help="(default: %(default)s)")
    add("--seconds", type=_duration, default=1.5, help="length of one timing (default: 1.5)")

    check = command("check", _check, "decode every image in a folder and list the bad ones")
    check.add_argument("folder", metavar="FOLDER", help="a path or an fsspec URL, with subfolders")
    check.add_argument(
        "--workers", type=_count, help="threads (default: one per CPU; 32 for a URL)"
    )

    run = command("run", _run, "run a program with every torch DataLoader on threads")
    run.usage = f"{PROGRAM} run [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
    add = run.add_argument
    add("--cache", type=_size, metavar="SIZE", help="each loader's cache=, such as 8GB")
    add("--seed", type=int, metavar="N", help="each loader's seed=")
    add("--workers", type=_workers, metavar="N", help="num_workers for each map-style dataset")
    add("--report", action="store_true", help="print each loader's explain() and stats() at exit")
    add("-m", action="store_true", dest="is_module", help="the program is a module")
    # One argument for both, or argparse would take a `--` from the program's.
    program = "a Python file, a module or a console script, and its arguments"
    add("program", nargs=argparse.REMAINDER, metavar="PROGRAM", help=program)
    return parser


def _bench(arguments: argparse.Namespace) -> int:
    from .bench import BenchError
    from .bench.command import bench

    try:
        bench(arguments.folder, arguments.workers, arguments.batch_size, arguments.seconds)
    except BenchError as error:
        print(f"{PROGRAM} bench: error: {error}", file=sys.stderr)
        return 1
    return 0


def _check(arguments: argparse.Namespace) -> int:
    from ..datasets.storage import is_url
    from ..engine.cores import usable_cpus
    from .check import check

    workers = arguments.workers or (32 if is_url(arguments.folder) else usable_cpus())
    try:
        return 0 if check(arguments.folder, workers) else 1
    except (OSError, ImportError) as error:
        print(f"{PROGRAM} check: error: {error}", file=sys.stderr)
        return 2


def _run(arguments: argparse.Namespace) -> int:
    from .run import find_program, run

    program = find_program(["-m"] * arguments.is_module + arguments.program)
    if program is None:
        name = "".join(arguments.program[:1])
        problem = f"SCRIPT must be a Python file, or COMMAND a console script, not {name!r}"
        print(f"{PROGRAM} run: error: {problem}", file=sys.stderr)
        return 2
    options = {"cache": arguments.cache, "seed": arguments.seed}
    given = {name: value for name, value in options.items() if value is not None}
    run(program, arguments.workers, given, arguments.report)
    return 0


def _size(text: str) -> int | None:
    try:
        return check_size(int(text) if text.isdecimal() else text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _workers(text: str) -> int | str:
    if not (text.isdecimal() or text == "auto"):
        raise argparse.ArgumentTypeError(f"expected a whole number or auto, not {text!r}")
    return text if text == "auto" else int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _duration(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
