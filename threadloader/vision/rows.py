"""Carries out a plan that is native throughout, straight into the rows of a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np
import torch

from .augmenting import ErasePass, size_through
from .decoding import Options
from .kernel import Progress, Recipe, Source
from .operations import Size, assemble
from .picture import Picture, as_picture, open_source
from .plan import Plan
from .stages import KernelPass, Stage
from .tone import IDENTITY_TABLE, Tone
from .transforms import draws

Failures = list[tuple[int, Exception]]


@dataclass(frozen=True)
class Chunk:
    """Neighbouring rows of a batch. Row i draws from `key` and `position + i`, and nothing else."""

    sources: Sequence[Source] | np.ndarray
    out: np.ndarray  # (N, C, H, W)
    name_of: Callable[[int], str]
    key: int
    position: int
    progress: Progress
    levels_only: bool  # leave the looking up of values to the device


@dataclass(frozen=True, eq=False)
class RowMaker:
    before: tuple[Stage, ...]
    last: KernelPass
    eraser: ErasePass | None
    options: Options
    source_size: Size | None
    size: Size

    @classmethod
    def of(cls, plan: Plan, options: Options, source_size: Size | None) -> "RowMaker | None":
        """None unless the plan makes tensors of one size, with no step that runs as written."""
        stages = plan.stages
        if not stages or not plan.is_all_native:
            return None
        eraser = stages[-1] if isinstance(stages[-1], ErasePass) else None
        stages = stages[:-1] if eraser else stages
        last, size = stages[-1], size_through(stages, source_size)
        if size is None or not (isinstance(last, KernelPass) and last.tone.makes_tensor):
            return None
        return cls(stages[:-1], last, eraser, options, source_size, size)

    @property
    def tone(self) -> Tone:
        return self.last.tone

    @property
    def format(self) -> tuple[tuple[int, int, int], torch.dtype]:
        return (self.tone.channels, self.size[1], self.size[0]), self.tone.values.dtype

    @property
    def is_one_call(self) -> bool:
        """Whether Python does nothing per sample."""
        return not (self.before or self.eraser or self.options.exif_orientation)

    @cached_property
    def _first_recipe(self) -> Recipe | None:
        """For the kernel to do the first stage of a whole chunk at once, where it can."""
        first = (*self.before, self.last)[0]
        if self.options.exif_orientation or not isinstance(first, KernelPass):
            return None
        if first.size_after(self.source_size) is None:
            return None
        return Recipe(assemble(first.program()), first.tone.table, self.options.reduced_decode)

    def make(self, chunk: Chunk) -> Failures:
        """Returns the offset and the error of each row that failed."""
        recipe = self._first_recipe
        if recipe is None:
            failures = self._by_sample(chunk, chunk.sources, self.before, [])
        elif self.before:
            width, height = size_through(self.before[:1], self.source_size) or (0, 0)
            pixels = np.empty((len(chunk.out), height, width, 3), np.uint8)
            failures = _render(recipe, chunk, pixels.transpose(0, 3, 1, 2))
            failures = self._by_sample(chunk, pixels, self.before[1:], failures)
        else:
            recipe = replace(recipe, table=IDENTITY_TABLE) if chunk.levels_only else recipe
            failures = _render(recipe, chunk, chunk.out)
        if self.eraser:
            self._erase(self.eraser, chunk)
        return failures

    def _by_sample(
        self, chunk: Chunk, sources: Any, stages: Sequence[Stage], failures: Failures
    ) -> Failures:
        failed, progress = {offset for offset, _ in failures}, chunk.progress
        table = IDENTITY_TABLE if chunk.levels_only else self.tone.table
        for offset, source in enumerate(sources):
            if offset in failed:
                continue
            progress[Progress.CURRENT], start = offset, perf_counter()
            try:
                value = self._open(source, chunk, offset)
                opened = perf_counter()
                with draws.keyed(_seed(chunk, offset, 0)):
                    for stage in stages:
                        value = stage(value)
                    picture = as_picture(value)
                    assert picture is not None
                    self.last.render(picture, table, chunk.out[offset])
            except Exception as error:
                failures.append((offset, error))
                continue
            progress[Progress.READ] += opened - start
            progress[Progress.TRANSFORM] += perf_counter() - opened
        return sorted(failures, key=lambda failure: failure[0])

    def _open(self, source: Source, chunk: Chunk, offset: int) -> Any:
        if isinstance(source, np.ndarray):
            return Picture(source, (source.shape[1], source.shape[0]))
        return open_source(source, self.options, chunk.name_of(offset))

    def _erase(self, eraser: ErasePass, chunk: Chunk) -> None:
        images = self.tone.as_tensor(chunk.out)
        for offset in range(len(images)):
            with draws.keyed(_seed(chunk, offset, 1)):
                eraser.erase_in_place(images, offset)


def _seed(chunk: Chunk, offset: int, purpose: int) -> int:
    return (chunk.key << 33) + ((chunk.position + offset) << 1) + purpose


def _render(recipe: Recipe, chunk: Chunk, out: np.ndarray) -> Failures:
    if out.shape[1] == 1:
        return recipe.render_grey(np.asarray(chunk.sources), out, chunk.name_of, chunk.key)
    sources = list(chunk.sources)
    return recipe.render(sources, out, chunk.name_of, chunk.key, chunk.position, chunk.progress)
