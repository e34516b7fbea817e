"""Keeps the pixels of the files that a dataset's own code opens.

Such a file has been read by then, so its contents say whether an entry still holds. Its program has
been drawn too, so which part of that comes again next time is a guess.
"""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..images import decoding, kernel
from ..images.local import BY_KERNEL, HITS, SPARED, local
from ..images.program import INSTRUCTION_BYTES, Opcode, decode
from ..transforms.operations import Size
from .cache import Cache
from .files import digest_of
from .store import Entry, Label, Shape


class OpenedFile:
    """The cache's handle on a file that the dataset's code has opened."""

    __slots__ = ("_key", "_digest", "_is_hit", "_is_spared", "_file_bytes")

    def __init__(self, data: bytes, use: object, stream: Any = None, settings: int = 0) -> None:
        """Each `use` has an entry of its own. `settings` hashes what else the pixels depend on."""
        latest, path, self._is_hit = local.latest_read
        if latest is not data:
            raw = stream.raw if type(stream) is io.BufferedReader else stream
            path, self._is_hit = raw.name if type(raw) is io.FileIO else stream, False
        self._digest, self._file_bytes, self._is_spared = (
            digest_of(data, settings),
            len(data),
            False,
        )
        # By its path if it has one, so that a replaced file's entry is seen to be out of date.
        self._key = hash((path if isinstance(path, str) else self._digest, use))

    def find(self, cache: Cache) -> Entry | None:
        entry = cache.find(self._key)
        if entry is None or entry.digest == self._digest:
            return entry
        cache.discard(self._key)
        return None

    def count_hit(self) -> None:
        """Counts a cache hit, once for the file however many views are made of it."""
        local.report[HITS] += not self._is_hit
        local.report[SPARED] += not self._is_spared
        self._is_hit = self._is_spared = True

    def keep(
        self,
        cache: Cache,
        shape: Shape,
        write: Callable[[np.ndarray], object],
        head: bytes = b"",
    ) -> np.ndarray | None:
        """Has `write` fill an entry, unless slow storage needs the room for the files' bytes."""
        self._is_hit = self._is_spared = True
        if cache.slowness > 1 and cache.choose([math.prod(shape), self._file_bytes]):
            return None
        return cache.add(self._key, Label(0, self._digest, hash(head), len(head)), shape, write)


class OpenedJpeg(OpenedFile):
    """An opened JPEG that the kernel is yet to decode."""

    __slots__ = ("_size",)

    def __init__(self, data: bytes, size: Size, reduced: bool = False, stream: Any = None) -> None:
        super().__init__(data, ("kernel", reduced), stream)
        self._size = size

    def through_cache(
        self, data: bytes, program: bytes, options: kernel.Options
    ) -> tuple[kernel.Source, bytes]:
        """Returns cached pixels and the rest of the program, or else its arguments unchanged."""
        cache: Any = local.cache
        if cache is None:
            return data, program
        if entry := self.find(cache):
            if hash(program[: entry.head_length]) == entry.head:
                local.report[BY_KERNEL] -= not self._is_spared
                self.count_hit()
                return entry.data, program[entry.head_length :]
            cache.discard(self._key)
        if cache.is_full:
            return data, program
        # After a wrong guess it keeps the decoded pixels, which serve any program.
        head, (width, height) = (b"", self._size) if entry else guess_head(program, self._size)
        if options.reduced_decode and not head:  # the pixels depend on the first resize
            return data, program

        def write(out: np.ndarray) -> None:
            kernel.render((data,), (head,), out, True, kernel.IDENTITY_TABLE, options)

        pixels = self.keep(cache, (height, width, decoding.channels(memoryview(data))), write, head)
        return (data, program) if pixels is None else (pixels, program[len(head) :])


def guess_head(program: bytes, size: Size) -> tuple[bytes, Size]:
    """The instructions that look fixed, and the size after them: a reduction of the whole picture,
    and a crop of its middle."""
    first, second = program[:INSTRUCTION_BYTES], program[INSTRUCTION_BYTES : 2 * INSTRUCTION_BYTES]
    if not first:
        return b"", size
    code, (width, height, _, _, *box) = decode(first)
    is_whole = box[:4] in ([0, 0, 0, 0], [0, 0, *size])
    if code != Opcode.RESIZE or not is_whole or width >= size[0] or height >= size[1]:
        return b"", size
    if second:
        code, (left, top, across, down, *_) = decode(second)
        off_centre = max(abs(2 * left + across - width), abs(2 * top + down - height))
        if code == Opcode.CROP and off_centre <= 1:
            return first + second, (int(across), int(down))
    return first, (int(width), int(height))
