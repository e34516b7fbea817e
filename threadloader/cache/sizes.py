"""Reads, checks and prints a cache's size."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache
from numbers import Real
from pathlib import Path

import psutil

from ..control_groups import control_groups

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE | re.ASCII)
_EXPECTED = 'cache must be None, a number of bytes, or a size such as "8GB" or "512MiB"'


def check_size(size: object) -> int | None:
    """Returns the argument `cache` in bytes, or None if it turns the cache off."""
    if size is None or size is False:
        return None
    if isinstance(size, bool) or not isinstance(size, str | Real):
        raise TypeError(f"{_EXPECTED}, got {size!r}")
    if isinstance(size, str) and (parts := _SIZE.fullmatch(size)):
        number, prefix, is_binary = parts.groups()
        unit = (1024 if is_binary else 1000) ** " KMGT".index((prefix or " ").upper())
        exact = Fraction(number) * unit
        count = int(exact) if prefix or exact.denominator == 1 else -1
    else:
        count = -1 if isinstance(size, str) or size % 1 != 0 else int(math.floor(size))
    if count < 0:
        raise ValueError(f"{_EXPECTED}, got {size!r}")
    limit, holder = memory_limit()
    if count > limit:
        raise ValueError(
            f"cache={size!r} is more than the {format_size(limit)} of memory that {holder}. "
            "Each loader on each rank has a cache of this size."
        )
    return count or None


def format_size(count: float) -> str:
    """Formats a number of bytes, rounded up, as text that `check_size` accepts."""
    power = min(max(len(str(int(count))) - 1, 0) // 3, 4)
    tenths = math.ceil(10 * count / 1000**power)
    return f"{tenths / 10:g}{' KMGT'[power].strip()}B"


def memory_limit(root: Path = Path("/")) -> tuple[int, str]:
    """Returns the most memory that this process may use, and the source of that limit."""
    return min([*_fixed_limits(root), *_resource_limits()])


@cache
def _fixed_limits(root: Path) -> list[tuple[int, str]]:
    limits = [(psutil.virtual_memory().total, "this machine has")]
    for folder, version in control_groups("memory", root):
        with suppress(OSError, ValueError):  # no such file, or "max"
            name = "memory.max" if version == 2 else "memory.limit_in_bytes"
            limits.append((int((folder / name).read_text()), "this container or job may use"))
    return limits


def _resource_limits() -> Iterator[tuple[int, str]]:
    with suppress(ImportError):  # Windows
        import resource

        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            if (limit := resource.getrlimit(kind)[0]) > 0:
                yield limit, "ulimit allows this process"
