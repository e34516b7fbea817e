"""Opens the image files of a whole batch: from the cache, from storage or from the disk."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from time import perf_counter
from typing import Any

from PIL import Image

from ..cache.batches import Decoded, cached_sources
from ..cache.cache import Cache
from ..cache.files import DISK, Files
from ..cache.remote import RemoteFiles
from ..datasets.storage import Storage
from ..images import decoding, kernel, pending, probes
from ..images.image import DeferredImage
from ..images.kernel import Progress
from ..images.local import BY_KERNEL, local
from ..images.plan import Plan
from ..transforms.operations import Size
from .recognition import Known

_MOST_FILES, _MOST_BYTES = 32, 1 << 28

Opened = tuple[Plan, kernel.Source, Size] | Exception


def files_of(known: Known) -> Files:
    """How a cache checks and reads a dataset's files."""
    return RemoteFiles(known.storage) if known.storage else DISK


def open_files(
    known: Known,
    paths: Sequence[str],
    name_of: Callable[[int], str],
    cache: Cache | None,
    on_reading: Callable[[int], object] = lambda offset: None,
) -> Iterator[list[Opened]]:
    """Yields the files in order, as many at a time as are worth holding in memory.

    `on_reading` is called with the offset of each file at which waiting may begin.
    """
    plan, storage, decode = known.plan, known.storage, _decoder(known.decode)
    found: Iterator[Any] = iter(paths)
    if cache:
        found = cached_sources(cache, plan.head, files_of(known), paths, decode)
    most_pixels = (Image.MAX_IMAGE_PIXELS or 1 << 32) if probes.is_exact("decode") else 0
    done, sources = 0, list[Any]()
    while done < len(paths):
        while len(sources) < min(len(paths) - done, _MOST_FILES):
            if cache or storage:
                on_reading(done + len(sources))
            source = next(found)
            sources.append(
                _download(storage, source) if storage and type(source) is str else source
            )
            if (
                type(sources[-1]) is bytes
                or type(source) is Decoded
                and source.pixels.flags.writeable
            ):
                break  # it has just been read, and may be large
        on_reading(done)
        are_decoded = all(type(source) is Decoded for source in sources)
        jpegs = (
            [None] * len(sources) if are_decoded else kernel.open_jpegs((*sources,), _MOST_BYTES)
        )
        chunk: list[Opened] = []
        for jpeg in jpegs:
            source, done = sources.pop(0), done + 1
            if jpeg and jpeg[1] and jpeg[2][0] * jpeg[2][1] <= most_pixels:
                local.report[BY_KERNEL] += 1
                chunk.append((plan, jpeg[0], jpeg[2]))
            elif type(source) is Decoded:
                size = source.pixels.shape[1::-1]
                chunk.append(
                    (plan.after_head if source.is_after_head else plan, source.pixels, size)
                )
            elif isinstance(source, Exception):
                chunk.append(source)
            else:
                on_reading(done - 1)
                yield [
                    *chunk,
                    _by_pillow(plan, decode, bytes(jpeg[0]) if jpeg else source, name_of(done - 1)),
                ]
                chunk = []
        if chunk:
            yield chunk


@cache
def _decoder(decode: Callable[..., Image.Image]) -> Callable[..., DeferredImage]:
    return partial(_decode, decode)


def _decode(decode: Callable[..., Image.Image], data: bytes, name: str = "") -> DeferredImage:
    start = perf_counter()
    image = decode(data, name)
    pixels = pending.pixels_of(image) or DeferredImage.copy_of(image)
    kernel.progress()[Progress.DECODE] += perf_counter() - start
    return pixels


def _by_pillow(plan: Plan, decode: Callable[..., DeferredImage], source: Any, name: str) -> Opened:
    try:
        if type(source) is str:
            source = _timed_read(partial(decoding.read, source, name))
        image = decode(source, name)
        return plan, image.as_source(), image.size
    except Exception as error:
        return error


def _download(storage: Storage, url: str) -> bytes | Exception:
    try:
        return _timed_read(partial(storage.fetch, url))
    except Exception as error:
        return error


def _timed_read(read: Callable[[], bytes]) -> bytes:
    start = perf_counter()
    try:
        return read()
    finally:
        kernel.progress()[Progress.READ] += perf_counter() - start
