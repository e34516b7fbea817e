"""The stages of a plan. Each is called with one sample and says what it is when printed."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from .kernel import Recipe
from .operations import Instruction, Size, assemble
from .picture import Picture, as_picture, as_written
from .tone import Tone
from .transforms.base import Step
from .transforms.geometry import Geometry


def name_of(step: Step) -> str:
    return getattr(step, "__name__", type(step).__name__)


@dataclass(frozen=True, eq=False)
class AsWritten:
    """A step that the user's own object carries out."""

    step: Step
    reason: str

    def __call__(self, value: Any) -> Any:
        return self.step(as_written(value))

    def __str__(self) -> str:
        return f"as written: {name_of(self.step)} ({self.reason})"


@dataclass(frozen=True, eq=False)
class KernelPass:
    """Neighbouring steps that one call of the kernel carries out."""

    tone: Tone
    steps: tuple[Step, ...] = ()
    moves: tuple[tuple[Geometry, bool], ...] = ()  # with whether the user applies it to a tensor

    def program(self) -> list[Instruction]:
        """With the drawing left to the kernel."""
        return [each for move, on_tensor in self.moves for each in move._program(on_tensor)]

    def size_after(self, size: Size | None) -> Size | None:
        for move, _ in self.moves:
            size = move._size_after(size)
        return size

    def __call__(self, value: Any) -> Any:
        """Draws from torch's generator, just as the steps themselves would."""
        picture = as_picture(value)
        if picture is not None:
            return self._render(picture)
        for step in self.steps:
            value = step(value)
        return value

    def _render(self, picture: Picture) -> Any:
        out = self.render(picture, self.tone.table)
        if self.tone.makes_tensor:
            return self.tone.as_sample(self.tone.as_tensor(out))
        return picture.with_pixels(out.transpose(1, 2, 0))

    def render(
        self, picture: Picture, table: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        """The picture's levels, moved and looked up in `table`, with shape (3, H, W)."""
        size, program = picture.size, [*picture.prefix]
        for move, on_tensor in self.moves:
            for operation in move._draw(*size):
                size = operation.size_after(size)
                program.append(operation.encode(on_tensor))
        if min(size) < 1:
            raise ValueError(f"cannot transform {picture.name}: its size would be {size}")
        if out is None and self.tone.makes_tensor:
            out = np.empty((3, size[1], size[0]), table.dtype)
        elif out is None:
            out = np.empty((size[1], size[0], 3), table.dtype).transpose(2, 0, 1)
        recipe = Recipe(assemble(program), table, picture.options.reduced_decode)
        for _, error in recipe.render([picture.source], out[None], lambda _: picture.name):
            raise error
        return out

    def __str__(self) -> str:
        return f"native: {', '.join(map(name_of, self.steps)) or 'back to a tensor'}"


class Stage(Protocol):
    def __call__(self, value: Any, /) -> Any: ...
