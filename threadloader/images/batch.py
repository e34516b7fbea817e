"""Runs stages that are all native straight into the rows of a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, takewhile
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ..cache.batches import Decoded, FixedHead
from ..transforms import draws
from ..transforms.operations import InterpolationMode
from . import decoding, kernel
from .image import UNKNOWN_SIZE, DeferredImage, open_image
from .kernel import IDENTITY_TABLE, Failures, Progress, Source
from .lookup import LookupTable
from .pipeline import (
    AsWritten,
    Branch,
    Erase,
    Move,
    Stage,
    is_geometry_or_conversion,
    name_of,
    run,
    size_after,
)
from .program import Opcode, Size, encode
from .recognise import NotNative, is_timm_conversion

# The route decides the draws, so the batches of a `seed=` depend on these two never changing.
_MOST_INSTRUCTIONS_IN_A_ROW = 14
_OTHER_FILTERS = (InterpolationMode.BOX, InterpolationMode.HAMMING, InterpolationMode.LANCZOS)

_BLACK = np.zeros((1, 1), np.uint8)


@dataclass(frozen=True)
class Chunk:
    """Neighbouring rows of a batch. Row i draws from `key` and `position + i`, and nothing else."""

    sources: Sequence[Source | Decoded] | np.ndarray
    out: np.ndarray  # (N, C, H, W), laid out channels first or last
    name_of: Callable[[int], str]
    key: int
    position: int
    progress: Progress
    levels_only: bool  # leave the looking up of values to the device


class BatchWriter:
    """Writes transformed images into the rows of a batch.

    The kernel draws for the leading geometry, if that gives one size. Python draws for the rest,
    and adds its instructions to each sample's program.
    """

    def __init__(
        self, stages: Sequence[Stage], options: decoding.Options, source_size: Size | None
    ) -> None:
        """Raises NotNative unless the stages are native and make tensors of one size."""
        _require_native(stages)
        size, table = size_after(stages, source_size), stages[-1].table_after if stages else None
        if size is None or table is None:
            raise NotNative("the samples need not be tensors of one size")
        self.table: LookupTable = table
        self.size: Size = size
        self.eraser = stages[-1] if isinstance(stages[-1], Erase) else None
        stages = stages[:-1] if self.eraser else stages
        head = list(takewhile(is_geometry_or_conversion, stages))
        self._head_size = None if options.exif_orientation else size_after(head, source_size)
        self._head = head if self._head_size else []
        self._instructions = _instructions_of(self._head)
        self._program = b"".join(self._instructions)
        self._rest, self._options = stages[len(self._head) :], options

    @property
    def format(self) -> tuple[tuple[int, int, int], torch.dtype]:
        return (len(self.table.values), self.size[1], self.size[0]), self.table.values.dtype

    @cached_property
    def fixed_head(self) -> FixedHead:
        """The deterministic first stages, whose result the cache may hold."""
        return FixedHead([*self._head, *self._rest], self._options)

    @property
    def is_one_call(self) -> bool:
        """Whether a chunk takes one kernel call, with no Python for each sample."""
        return not (self._rest or self.eraser)

    def write(self, chunk: Chunk) -> Failures:
        """Fills a chunk's rows, and returns the offset and the error of each that failed."""
        table = IDENTITY_TABLE if chunk.levels_only else self.table.raw
        channels_last = not chunk.out.flags.c_contiguous
        out = chunk.out.transpose(0, 2, 3, 1) if channels_last else chunk.out
        failures: Failures = []
        if not self._head_size:
            self._write_one_by_one(chunk, out, channels_last, table, failures)
        elif self._rest or self._program or len(self.table.values) > 1:
            sources, programs = self._leading_programs(chunk.sources)
            if self._rest:
                drawn = self._draw_programs(chunk, sources, programs, failures)
                sources, programs = zip(*drawn, strict=True)
            options = self._kernel_options(chunk, chunk.name_of, 0)
            failures += kernel.render(sources, programs, out, channels_last, table, options)
        else:
            kernel.look_up(np.asarray(chunk.sources), table, out)
        if self.eraser:
            for offset, image in enumerate(self.table.as_tensor(chunk.out)):
                with draws.keyed(_seed(chunk, offset, 1)):
                    self.eraser.erase_in_place(image)
        return sorted(failures, key=lambda failure: failure[0])

    def _kernel_options(
        self, chunk: Chunk, name_of: Callable[[int], str], offset: int
    ) -> kernel.Options:
        reduced = self._options.reduced_decode
        return kernel.Options(name_of, reduced, chunk.key, chunk.position + offset, chunk.progress)

    def _leading_programs(self, sources: Any) -> tuple[tuple[Source, ...], tuple[bytes, ...]]:
        """The sources for the kernel, and what is left of the leading geometry for each."""
        if isinstance(sources, np.ndarray) or Decoded not in map(type, sources):
            return tuple(sources), (self._program,) * len(sources)
        whole, tail = self._program, self._program[len(self.fixed_head.program) :]
        programs = [tail if type(s) is Decoded and s.is_after_head else whole for s in sources]
        return tuple(s.pixels if type(s) is Decoded else s for s in sources), tuple(programs)

    def _draw_programs(
        self, chunk: Chunk, sources: Sequence[Source], programs: Sequence[bytes], failures: Failures
    ) -> Iterator[tuple[Source, bytes]]:
        table = self._head[-1].table_after if self._head else None
        for offset, (source, program) in enumerate(zip(sources, programs, strict=True)):
            options = self._kernel_options(chunk, partial(_name_row, chunk, offset), offset)
            start = DeferredImage(source, UNKNOWN_SIZE, "RGB", options)
            image = start.then("", program, self._head_size, len(self._instructions))
            image.table = table
            try:
                with draws.keyed(_seed(chunk, offset, 0)):
                    image = run(self._rest, image)
                yield image.flatten()
            except Exception as error:
                failures.append((offset, error))
                yield _BLACK, encode(Opcode.CENTER_CROP, *self.size)

    def _write_one_by_one(
        self,
        chunk: Chunk,
        out: np.ndarray,
        channels_last: bool,
        table: np.ndarray,
        failures: Failures,
    ) -> None:
        """Writes a chunk file by file, for draws that need each one's size or orientation."""
        progress = chunk.progress
        for offset, source in enumerate(chunk.sources):
            progress[Progress.CURRENT], start = offset, perf_counter()
            try:
                image, stages = self._open(source, chunk.name_of(offset))
                opened = perf_counter()
                with draws.keyed(_seed(chunk, offset, 0)):
                    run(stages, image).render(out[offset], channels_last, table)
            except Exception as error:
                failures.append((offset, error))
                continue
            progress[Progress.READ] += opened - start
            progress[Progress.TRANSFORM] += perf_counter() - opened

    def _open(self, source: Any, name: str) -> tuple[DeferredImage, Sequence[Stage]]:
        """Opens a source, and returns the image with the stages that are yet to run on it."""
        if type(source) is not Decoded:
            image = open_image(source, self._options, name)
            is_deferred = type(image) is DeferredImage
            return image if is_deferred else DeferredImage.copy_of(image), self._rest
        image = DeferredImage.of_pixels(source.pixels)
        image.options = kernel.Options(lambda _: name)
        done = self.fixed_head.stages if source.is_after_head else []
        image.table = done[-1].table_after if done else None
        return image, self._rest[len(done) :]


def _name_row(chunk: Chunk, offset: int, _: int) -> str:
    return chunk.name_of(offset)


def _seed(chunk: Chunk, offset: int, purpose: int) -> int:
    return (chunk.key << 33) + ((chunk.position + offset) << 1) + purpose


def _instructions_of(stages: Sequence[Stage]) -> list[bytes]:
    return [each for stage in stages if isinstance(stage, Move) for each in stage.program()]


def _require_native(stages: Sequence[Stage]) -> None:
    for stage in stages:
        drawer, name = getattr(stage, "drawer", None), name_of(stage.step)
        if isinstance(stage, AsWritten):
            raise NotNative(f"{name} runs as written: {stage.reason}")
        if getattr(drawer, "num_output_channels", 3) == 1:
            raise NotNative(f"{name} leaves one channel")
        if getattr(drawer, "interpolation", None) in _OTHER_FILTERS:
            raise NotNative(f"{name} has another filter than nearest, bilinear or bicubic")
        if is_timm_conversion(stage.step):
            raise NotNative(f"{name} is timm's")
        for branch in stage.branches if isinstance(stage, Branch) else ():
            _require_native(branch)
    for _, neighbours in groupby(stages, is_geometry_or_conversion):
        if len(_instructions_of(list(neighbours))) > _MOST_INSTRUCTIONS_IN_A_ROW:
            raise NotNative("too many steps of geometry come in a row")
