"""MkDocs hooks: the README is the site's first page, and its table of pages orders the menu."""

import logging
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
PAGES_AT_THE_ROOT = {
    "README.md": "index.md",
    **{name: name for name in ("CHANGELOG.md", "CONTRIBUTING.md")},
}
RELATIVE_LINK = re.compile(r"\[([^][]+)\]\((?!\w+:)([^)#\s]+)(#[^)]*)?\)")

log = logging.getLogger("mkdocs.hooks")


def on_config(config):
    readme = (ROOT / "README.md").read_text("utf-8")
    rows = re.findall(r"^\| \[(.+?)\]\(docs/([^#)]+)\) \|", readme, re.MULTILINE)
    listed = {page: title for title, page in rows}
    others = sorted({page.name for page in ROOT.glob("docs/*.md")} - listed.keys())
    menu = [{title: page} for page, title in listed.items()]
    config.nav = [{"Home": "index.md"}, *menu, *others, "CHANGELOG.md", "CONTRIBUTING.md"]


def on_files(files, config):
    for source, page in PAGES_AT_THE_ROOT.items():
        files.append(File.generated(config, page, content=(ROOT / source).read_text("utf-8")))


def on_page_markdown(markdown, page, **_):
    """Links are written for the checkout. One to a file that the site lacks becomes its text."""
    folder = ROOT if page.file.src_uri in PAGES_AT_THE_ROOT.values() else ROOT / "docs"

    def for_the_site(link):
        text, target, anchor = link.groups("")
        path = (folder / target).resolve()
        if path.parent == ROOT / "docs":
            return f"[{text}]({path.name}{anchor})"
        if path.parent == ROOT and path.name in PAGES_AT_THE_ROOT:
            return f"[{text}]({PAGES_AT_THE_ROOT[path.name]}{anchor})"
        if not path.exists():
            log.warning("%s links to %s, which does not exist", page.file.src_uri, target)
        return text

    return RELATIVE_LINK.sub(for_the_site, markdown)
