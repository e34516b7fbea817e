"""Where Linux keeps the limits of this process's control groups."""

from collections.abc import Iterator
from pathlib import Path


def control_groups(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, int]]:
    """The folder of each group and of its ancestors, with its version of cgroups: 1 or 2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (
        line.split(":", 2) for line in memberships if line.count(":") > 1
    ):
        if controllers and controller not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / level
            yield folder, 1 if controllers else 2
