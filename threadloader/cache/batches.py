"""Serves and fills the cache for whole batches, whose transform is known before a file is read."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..images import decoding, kernel
from ..images.draws import KernelDraws
from ..images.image import DeferredImage
from ..images.kernel import Progress
from ..images.local import HITS, SPARED, local
from ..images.plan import Instructions
from ..images.program import Opcode, opcodes_in
from .cache import Cache
from .files import Files, Miss, find_or_read, keep_bytes

_PADDING = {Opcode.PAD, Opcode.PAD_TO}


class Decoded(NamedTuple):
    """A file's pixels."""

    pixels: np.ndarray  # (H, W, 3), or (H, W, 1) for three equal channels
    is_after_head: bool


def cached_sources(
    cache: Cache,
    head: bytes,
    files: Files,
    paths: Sequence[str],
    decode: Callable[[bytes], DeferredImage],
) -> Iterator[str | bytes | Decoded | Exception]:
    """Yields for each path its pixels, its bytes, the path itself if the cache has no part in it,
    or the error of a download. `head` is a plan's, whose result the cache may hold."""
    keys, progress = [hash((path, head, decode)) for path in paths], kernel.progress()
    start = perf_counter()
    wanted = paths
    if cache.is_full:
        wanted = [path for path, key in zip(paths, keys, strict=True) if cache.has(key)]
    versions = dict(zip(wanted, files.versions(cache, wanted), strict=True))
    progress[Progress.READ] += perf_counter() - start
    report = local.report
    for path, key in zip(paths, keys, strict=True):
        version = versions.get(path)
        try:
            found = version and find_or_read(cache, key, files, path, version)
        except Exception as error:
            yield error
            continue
        if found is None:
            yield path
        elif isinstance(found, Miss):
            source: bytes | Decoded = found.data
            with suppress(Exception):  # the fetcher meets it again, and names the sample
                source = _admit(cache, key, head, found, decode(found.data))
            progress[Progress.READ] += found.seconds
            yield source
        elif found.data.ndim == 1:
            report[HITS] += 1
            yield found.data.tobytes()
        else:
            report[HITS] += 1
            report[SPARED] += 1
            yield Decoded(found.data, found.head_length > 0)


def _admit(
    cache: Cache, key: int, head: bytes, miss: Miss, image: DeferredImage
) -> bytes | Decoded:
    """Keeps the best form of the file that there is room for, and returns the best one at hand."""
    at_hand = image.as_source()
    if type(at_hand) is kernel.Scanlines:
        image = DeferredImage.of_pixels(at_hand := image.to_array())
    if type(at_hand) is bytes:
        is_grey = decoding.channels(at_hand) == 1
    else:
        is_grey, at_hand = at_hand.ndim == 2 or _is_grey(at_hand), Decoded(at_hand, False)
    channels = 1 if is_grey and _PADDING.isdisjoint(opcodes_in(head)) else 3

    def size_of(form: DeferredImage) -> int:
        return math.prod(form.size) * channels

    forms = [Instructions(head, False)(image, KernelDraws(None))]
    if size_of(image) < size_of(forms[0]):
        forms.append(image)
    sizes = [size_of(form) for form in forms]
    if cache.bytes_save_more(len(miss.data), sizes[-1]):
        sizes.append(len(miss.data))
    if (choice := cache.choose(sizes)) < len(forms):
        form, is_after_head = forms[choice], choice == 0
        label = miss.label._replace(head_length=len(head) * is_after_head)
        shape = form.height, form.width, channels
        kept = cache.add(key, label, shape, lambda out: form.render(out, True))
        if kept is not None:
            return Decoded(kept, is_after_head)
    keep_bytes(cache, key, miss)
    return at_hand


def _is_grey(pixels: np.ndarray) -> bool:
    rows = pixels[len(pixels) // 2], pixels  # one row settles it for most pictures
    return all(np.array_equal(each[..., 0], each[..., at]) for each in rows for at in (1, 2))
