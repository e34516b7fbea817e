"""A plan: a run of known transforms as frozen data, which makes one image at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from ..isolation.current import current
from ..transforms.augmentation import RandomErasing
from ..transforms.branching import Branching
from ..transforms.operations import Size
from . import pending
from .draws import KernelDraws, draw_program, unshared_streams
from .image import DeferredImage
from .lookup import LookupTable
from .program import Opcode

# torchvision builds these results afresh, without the metadata that a later step might read.
_FORGETFUL = sum(
    1 << code for code in (Opcode.PAD, Opcode.BRIGHTNESS, Opcode.CONTRAST, Opcode.HUE, Opcode.GREY)
)

Stage = Callable[[DeferredImage, KernelDraws], DeferredImage]


@dataclass(frozen=True, slots=True)
class Instructions:
    """A stage whose parameters the kernel draws. Any other stage draws in Python."""

    code: bytes
    is_random: bool

    def __call__(self, image: DeferredImage, draws: KernelDraws) -> DeferredImage:
        program, size, opcodes = draws.program(self, image.size, image.options.name)
        if program:
            image = image.then(program, size)
            if opcodes & _FORGETFUL:
                image.info = None
        return image


@dataclass(frozen=True, eq=False)
class Plan:
    """What some steps do to a PIL image: the stages, then the table, and then the eraser."""

    mode: str  # of the images that it makes, before the table
    size: Size | None  # of every one of them, if they agree
    names: tuple[str, ...] = ()  # of the steps
    stages: tuple[Stage, ...] = ()
    table: LookupTable | None = None
    eraser: RandomErasing | None = None
    head: bytes = b""  # the instructions at its start that draw nothing
    count: int = 0  # how many of the steps that it was made from it stands for
    obstacle: str = ""  # the next one, with why that runs as written
    chooser: Branching | None = None  # that step, if only what it holds is the obstacle

    @cached_property
    def text(self) -> str:
        native = f"native: {', '.join(self.names)}" if self.names else ""
        return "; ".join(filter(None, [native, self.obstacle and f"as written: {self.obstacle}"]))

    @cached_property
    def is_random(self) -> bool:
        fixed = (type(stage) is Instructions and not stage.is_random for stage in self.stages)
        return not all(fixed) or self.eraser is not None

    @cached_property
    def draws_in_kernel(self) -> bool:
        return all(type(stage) is Instructions for stage in self.stages) and not self.eraser

    @cached_property
    def after_head(self) -> "Plan":
        """The plan for an image on which the head has run."""
        if not self.head:
            return self
        first: Any = self.stages[0]
        rest = replace(first, code=first.code[len(self.head) :])
        return replace(self, stages=(rest, *self.stages[1:]), head=b"")

    @cached_property
    def _only_code(self) -> bytes:
        """The usual plan is one stage in the kernel and a table."""
        is_usual = self.table and self.draws_in_kernel and len(self.stages) == 1
        return self.stages[0].code if is_usual else b""  # type: ignore[attr-defined]

    def apply(self, image: Image.Image, start: Any) -> Any:
        """Applies it to a PIL image. `start` is what `pending.at_hand` has made of that."""
        streams, is_decoded = current.streams or unshared_streams(), start.source is image
        if not is_decoded and type(image) is not Image.Image:
            pending.load_jpeg(image)
        if streams and (code := self._only_code) and not is_decoded and start.is_first_use():
            try:
                program, size, _ = draw_program(code, start.size, streams.lend_state())
            finally:  # a step that fails has drawn too
                streams.settle()
            return self.table.render_program(start.source, program, size)  # type: ignore[union-attr]
        draws = KernelDraws(streams)
        try:
            if self.table is None:
                start = start.copy()
                start.info = pending.info_of(image)
            result = self.draw(start, draws)
            if result is start and self.table is None:
                return image
            return self.make(result.detached() if is_decoded else result, draws)
        finally:
            draws.finish()

    def draw(self, image: DeferredImage, draws: KernelDraws) -> DeferredImage:
        """The image after the stages. It is `image` itself where the steps would return that."""
        for stage in self.stages:
            image = stage(image, draws)
        return image

    def make(self, image: DeferredImage, draws: KernelDraws) -> Any:
        """The PIL image or the tensor, from what `draw` has returned."""
        erasures = self.draw_erasures(image.size, draws) if self.eraser else ()
        if self.table is None:
            return pending.to_pil(image)
        tensor = self.table.render(image)
        return erase(tensor, erasures) if erasures else tensor

    def draw_erasures(self, size: Any, draws: KernelDraws) -> Any:
        return self.eraser._draw(draws, size, len(self.mode)) if self.eraser else ()


def erase(tensor: torch.Tensor, erasures: Any) -> torch.Tensor:
    for each in erasures:
        tensor[:, each.rows, each.columns] = each.values
    return tensor
