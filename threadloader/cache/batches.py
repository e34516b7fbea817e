"""Serves and fills the cache for whole batches, whose transform is known before a file is read."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ..images import decoding
from ..images.image import DeferredImage, open_image
from ..images.kernel import Progress, Source
from ..images.local import HITS, SPARED, local
from ..images.pipeline import Branch, Convert, Move, Stage, run
from ..images.program import Opcode, decode
from .cache import Cache
from .files import Files, Miss, find_or_read, keep_bytes

_DRAWING = (Opcode.FLIP, Opcode.RANDOM_CROP, Opcode.RANDOM_AREA)
_RESIZING = (Opcode.RESIZE, Opcode.RESIZE_SHORT)


class Decoded(NamedTuple):
    """A file's pixels, upright if that was asked for."""

    pixels: np.ndarray  # (H, W, 3), or (H, W, 1) for three equal channels
    is_after_head: bool


class FixedHead:
    """The leading stages of a transform that draw nothing, and so always give the same pixels."""

    def __init__(self, stages: Sequence[Stage], options: decoding.Options) -> None:
        self.stages, self.options = list(takewhile(_is_fixed, stages)), options
        self.program = b"".join(each for stage in self.stages for each in _program_of(stage))
        self.key = hash((self.program, options))
        # A reduced decode depends on the first resize, so that must be in the head for any file.
        self.allows_pixels = not options.reduced_decode or not any(
            isinstance(stage, Branch) or _has(stage, _RESIZING)
            for stage in stages[len(self.stages) :]
        )
        self.keeps_grey = not any(_has(stage, (Opcode.PAD,)) for stage in self.stages)


def _program_of(stage: Stage) -> list[bytes]:
    return stage.program() if isinstance(stage, Move) else []


def _has(stage: Stage, codes: Sequence[Opcode]) -> bool:
    return any(decode(instruction)[0] in codes for instruction in _program_of(stage))


def _is_fixed(stage: Stage) -> bool:
    return isinstance(stage, Move | Convert) and not _has(stage, _DRAWING)


def cached_sources(
    cache: Cache, head: FixedHead, files: Files, paths: Sequence[str], progress: Progress
) -> Iterator[Source | Decoded | Exception]:
    """Yields for each path its pixels, its bytes, the path itself if the cache has no part in it,
    or the error of a download."""
    keys, start = [hash((path, head.key)) for path in paths], perf_counter()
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
            source: Source | Decoded = found.data
            start = perf_counter()
            with suppress(Exception):  # the writer meets it again, and names the sample
                source = _admit(cache, key, head, found)
            progress[Progress.READ] += found.seconds
            progress[Progress.DECODE] += perf_counter() - start
            yield source
        elif found.data.ndim == 1:
            report[HITS] += 1
            yield found.data.tobytes()
        else:
            report[HITS] += 1
            report[SPARED] += 1
            yield Decoded(found.data, found.head_length > 0)


def _admit(cache: Cache, key: int, head: FixedHead, miss: Miss) -> Source | Decoded:
    """Keeps the best form of the file that there is room for, and returns the best one at hand."""
    image: Any = open_image(miss.data, head.options)
    if type(image) is DeferredImage:
        is_grey, at_hand = decoding.channels(miss.data) == 1, miss.data
    else:
        pixels = np.asarray(image)
        image, is_grey = DeferredImage.of_pixels(pixels), _is_grey(pixels)
        at_hand = Decoded(pixels, False)  # type: ignore[assignment]
    channels = 1 if is_grey and head.keeps_grey else 3

    def size_of(form: DeferredImage) -> int:
        return math.prod(form.size) * channels

    forms: list[DeferredImage] = [run(head.stages, image)] if head.allows_pixels else []
    if forms and size_of(image) < size_of(forms[0]) and not head.options.reduced_decode:
        forms.append(image)
    sizes = [size_of(form) for form in forms]
    if not forms or cache.bytes_save_more(len(miss.data), sizes[-1]):
        sizes.append(len(miss.data))
    if (choice := cache.choose(sizes)) < len(forms):
        form, is_after_head = forms[choice], choice == 0
        label = miss.label._replace(head_length=len(head.program) * is_after_head)
        shape = form.height, form.width, channels
        kept = cache.add(key, label, shape, lambda out: form.render(out, True))
        if kept is not None:
            return Decoded(kept, is_after_head)
    keep_bytes(cache, key, miss)
    return at_hand


def _is_grey(pixels: np.ndarray) -> bool:
    rows = pixels[len(pixels) // 2], pixels  # one row settles it for most pictures
    return all(np.array_equal(each[..., 0], each[..., at]) for each in rows for at in (1, 2))
