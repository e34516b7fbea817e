"""`python -m threadloader COMMAND`: arguments in, an exit status out.

A command is two functions: one declares its arguments, and one runs it and returns the status.
The second imports what it needs, so that no command pays for another's imports.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

PROGRAM = "python -m threadloader"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=PROGRAM)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, declare, run in [
        ("bench", "measure this loader beside torch's", _declare_bench, _bench),
        ("check", "decode every image in a folder and list the bad ones", _declare_check, _check),
        ("run", "run a script with every torch DataLoader on threads", _declare_run, _run),
    ]:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        declare(command)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        return 130


def _declare_bench(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "folder",
        nargs="?",
        type=Path,
        metavar="FOLDER",
        help="images in one subfolder per class (default: generated photos like ImageNet's)",
    )
    command.add_argument(
        "--workers", type=_count, help="workers for each loader (default: one per CPU, at most 8)"
    )
    command.add_argument("--batch-size", type=_count, default=64, help="(default: %(default)s)")
    command.add_argument(
        "--seconds", type=_duration, default=1.5, help="length of one timing (default: %(default)s)"
    )


def _bench(arguments: argparse.Namespace) -> int:
    from .bench import BenchError
    from .bench.command import bench

    try:
        bench(arguments.folder, arguments.workers, arguments.batch_size, arguments.seconds)
    except BenchError as error:
        print(f"{PROGRAM} bench: error: {error}", file=sys.stderr)
        return 1
    return 0


def _declare_check(command: argparse.ArgumentParser) -> None:
    command.add_argument("folder", metavar="FOLDER", help="searched with all its subfolders")
    command.add_argument("--workers", type=_count, help="threads (default: one per CPU)")


def _check(arguments: argparse.Namespace) -> int:
    from .check import check
    from .engine.cores import usable_cpus

    try:
        return 0 if check(arguments.folder, arguments.workers or usable_cpus()) else 1
    except OSError as error:
        print(f"{PROGRAM} check: error: {error}", file=sys.stderr)
        return 2


def _declare_run(command: argparse.ArgumentParser) -> None:
    command.usage = f"{PROGRAM} run [-h] SCRIPT [ARGS ...]"
    # One argument for both, or argparse would take a `--` from the script's.
    command.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file and its arguments"
    )


def _run(arguments: argparse.Namespace) -> int:
    from .integrations.script import run_script

    path, *rest = arguments.script or [""]
    if not Path(path).is_file():
        print(f"{PROGRAM} run: error: SCRIPT must be a Python file, not {path!r}", file=sys.stderr)
        return 2
    run_script(path, rest)
    return 0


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
