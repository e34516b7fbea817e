"""Renders images into the rows of a batch, many in one call of the kernel."""

from typing import Any

import numpy as np

from . import kernel
from .draws import KernelDraws
from .image import DeferredImage
from .plan import Instructions, Plan, erase

_NOTHING = Instructions(b"", is_random=False)


class BatchWriter:
    """Fills `out`, of shape (N, C, H, W) and laid out channels first or last, row after row."""

    def __init__(self, out: np.ndarray, draws: KernelDraws, levels_only: bool) -> None:
        """With `levels_only`, it leaves the looking up of values to the device."""
        self.count = 0  # rows that are written
        self._out, self._draws, self._levels_only = out, draws, levels_only
        self._channels_last = not out.flags.c_contiguous
        self._rows = out.transpose(0, 2, 3, 1) if self._channels_last else out
        self._sources: list[kernel.Source] = []
        self._programs: list[bytes] = []
        self._erasures: dict[int, Any] = {}

    def draw(self, plan: Plan, source: kernel.Source, size: Any) -> tuple[Any, bytes, Any]:
        """Makes one image's draws, for `add`."""
        if len(plan.stages) == 1 and type(stage := plan.stages[0]) is Instructions:
            program = self._draws.program(stage, size)[0]
        else:
            mode = "L" if isinstance(source, np.ndarray) and source.ndim == 2 else "RGB"
            source, program = plan.draw(DeferredImage(source, size, mode), self._draws).flatten()
        return source, program, plan.eraser and plan.draw_erasures(plan.size, self._draws)

    def add(self, source: kernel.Source, program: bytes, erasures: Any) -> None:
        if erasures:
            self._erasures[self.count + len(self._sources)] = erasures
        self._sources.append(source)
        self._programs.append(program)

    def render(self, plan: Plan) -> None:
        """Writes the images that have been added, all of which have this plan."""
        sources, programs, self._sources, self._programs = self._sources, self._programs, [], []
        if sources:
            rows = self._rows[self.count : self.count + len(sources)]
            kernel.render((*sources,), (*programs,), rows, self._channels_last, self._table(plan))
            self.count += len(sources)
        while self._erasures:
            row, erasures = self._erasures.popitem()
            erase(plan.table.as_tensor(self._out[row]), erasures)  # type: ignore[union-attr]

    def render_all(self, plan: Plan, pixels: np.ndarray) -> None:
        """Draws for and writes a whole batch of one size, with at most one stage, in the kernel."""
        if plan.stages or pixels.ndim == 4:
            stage, size = plan.stages[0] if plan.stages else _NOTHING, pixels.shape[2:0:-1]
            self._sources = [*pixels]
            self._programs = self._draws.programs(stage, size, len(pixels))
            return self.render(plan)
        kernel.look_up(pixels, self._table(plan), self._rows)
        self.count = len(pixels)

    def _table(self, plan: Plan) -> np.ndarray:
        return kernel.IDENTITY_TABLE if self._levels_only else plan.table.raw  # type: ignore[union-attr]
