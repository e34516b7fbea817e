"""Decodes every image under a folder, to find the bad files before a training run does."""

import os
import sys
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from tqdm import tqdm

from ..datasets.listing import EXTENSIONS, LocalTree, RemoteTree, images_under
from ..datasets.samples import Samples
from ..datasets.storage import Storage, is_url
from ..images import decoding

_QUEUED_PER_WORKER = 16


class ImageInfo(NamedTuple):
    format: str
    size: tuple[int, int]
    file_bytes: int


@dataclass
class Summary:
    bad: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    format_bytes: Counter[str] = field(default_factory=Counter)
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)

    def add(self, file: ImageInfo) -> None:
        self.formats[file.format] += 1
        self.format_bytes[file.format] += file.file_bytes
        self.sizes[file.size] += 1

    def lines(self) -> Iterator[str]:
        good = self.formats.total()
        if good:
            yield f"{'format':8}{'files':>11}{'MB':>12}"
            for name, count in self.formats.most_common():
                yield f"{name:8}{count:11,}{self.format_bytes[name] / 1e6:12,.1f}"
            sizes = sorted(self.sizes.elements(), key=lambda size: size[0] * size[1])
            marks = {"smallest": sizes[0], "median": sizes[good // 2], "largest": sizes[-1]}
            yield "Sizes: " + ", ".join(f"{mark} {w} x {h}" for mark, (w, h) in marks.items())
        yield f"{good:,} good, {self.bad:,} bad"


def check(folder: str, workers: int) -> bool:
    """Prints each bad file with its reason, then a summary. Returns whether all files are good."""
    storage = Storage(folder) if is_url(folder) else None
    tree = RemoteTree(storage) if storage else LocalTree(folder)
    samples = Samples((prefix, 0, names) for prefix, names in images_under(tree))
    if not samples:
        raise FileNotFoundError(f"no file under {tree.root} ends in {', '.join(EXTENSIONS)}")
    summary = Summary()
    inspected = _inspect_all(samples, storage, workers)
    results = tqdm(inspected, total=len(samples), unit="file", leave=False)
    for result, (path, _) in zip(results, samples, strict=True):
        if isinstance(result, ImageInfo):
            summary.add(result)
        else:
            summary.bad += 1
            tqdm.write(_printable(f"{path}: {result}"))
    print("\n" * bool(summary.bad) + "\n".join(summary.lines()))
    return not summary.bad


def _inspect_all(
    samples: Samples, storage: Storage | None, workers: int
) -> Iterator[ImageInfo | str]:
    pool = ThreadPoolExecutor(workers)
    window: deque[Future[ImageInfo | str]] = deque()
    try:
        for path, _ in samples:
            window.append(pool.submit(_inspect, path, storage))
            if len(window) > workers * _QUEUED_PER_WORKER:
                yield window.popleft().result()
        yield from (future.result() for future in window)
    finally:
        pool.shutdown(cancel_futures=True)


def _inspect(path: str, storage: Storage | None) -> ImageInfo | str:
    """Describes the image, or returns why the file is bad."""
    if os.path.exists(path) and not os.path.isfile(path):
        return "it is not a regular file"  # reading a pipe could wait for ever
    try:
        data = storage.fetch(path) if storage else decoding.read(path, path)
        size = decoding.decode(data, path).size
        return ImageInfo(decoding.identify(data, path), size, len(data))
    except Exception as error:
        return str(error).rpartition(f"cannot load {path}: ")[2]


def _printable(line: str) -> str:
    """A file's name may hold bytes that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)
