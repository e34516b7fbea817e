"""Rewrites the tables of docs/patches.md from the registry of patches."""

import inspect
from itertools import groupby
from pathlib import Path

import threadloader  # noqa: F401  It declares the patches.
from threadloader.patching.registry import PATCHES, Loss, When

PAGE = Path(__file__).parents[1] / "docs" / "patches.md"
MARK = "<!-- .ci/list_patches.py writes the rest of this page. -->"
HEADINGS = {
    When.THREADS: "When the first worker starts",
    When.GATE: 'When workers start, unless `isolation="none"`',
    When.DRAWS: "When isolated workers run your code, with `seed=`, and to try a plan",
    When.WORKERS: "When isolated workers run your code",
    When.IMAGES: "When your code runs with deferred images",
    When.CACHE: "The same, with a cache",
    When.LOADER: "When a loader is made",
    When.INSTALL: "Under `install()`",
}


def heading_of(patch):
    return next(text for when, text in HEADINGS.items() if patch.when & when)


def row_of(patch):
    names = ", ".join(f"`{name}`" for name in patch.changes)
    why = " ".join(inspect.getdoc(patch.apply).split())
    loss = "Slower" if patch.loss is Loss.SPEED else f"{patch.loss.value.title()}: {patch.without}"
    return f"| `{patch.module}`{': ' * bool(names)}{names} | {why} | {loss} |"


def page():
    order, parts = [*HEADINGS.values()], [PAGE.read_text().partition(MARK)[0] + MARK]
    patches = [each for each in PATCHES if not each.module.startswith("pytorch_lightning")]
    patches.sort(key=lambda each: (order.index(heading_of(each)), each.module.lower()))
    for heading, group in groupby(patches, heading_of):
        rows = "\n".join(map(row_of, group))
        parts.append(f"## {heading}\n\n| What | Why | Without it |\n|---|---|---|\n{rows}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
