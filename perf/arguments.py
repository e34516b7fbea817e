"""The command line that the image runs share."""

import argparse
from pathlib import Path

from threadloader.tools.bench.workload import default_workers


def image_run_parser(module: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="one subfolder per class (default: generated photos)"
    )
    parser.add_argument("--workers", type=int, default=default_workers())
    parser.add_argument("--batch-size", type=int, default=64)
    return parser
