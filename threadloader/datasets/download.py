"""Fetches a file whose checksum is known."""

import hashlib
import uuid
from collections.abc import Iterable
from pathlib import Path

_TIMEOUT_SECONDS = 30
_MOST_BYTES = 64 << 20
_CHUNK = 1 << 16


def download(urls: Iterable[str], md5: str, path: Path) -> None:
    """Saves the first answer that has the checksum. `path` appears whole or not at all."""
    from http.client import HTTPException  # slow to import, like the two below, and seldom needed

    path.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    for url in urls:
        try:
            data = _fetch(url, md5, path.name)
        except (OSError, HTTPException) as error:
            failures.append(f"{url}: {error}")
            continue
        # Every rank of a distributed run may be here at once.
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return
    advice = f"cannot download {path.name}; fetch it by other means and put it in {path.parent}"
    raise RuntimeError("\n".join([advice, *failures]))


def _fetch(url: str, md5: str, title: str) -> bytearray:
    from urllib.request import urlopen

    from tqdm import tqdm

    data = bytearray()
    with (
        urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        tqdm(desc=title, total=response.length, unit="B", unit_scale=True, disable=None) as bar,
    ):
        while len(data) <= _MOST_BYTES and (chunk := response.read(_CHUNK)):
            data += chunk
            bar.update(len(chunk))
    found = hashlib.md5(data, usedforsecurity=False).hexdigest()
    if found != md5:
        raise OSError(f"its checksum is {found}, not {md5}")
    return data
