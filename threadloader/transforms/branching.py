"""Transforms that decide at random which other transforms run."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from . import checks
from .base import Step, Transform
from .draws import Draws


class Branching(Transform):
    _draws_as_v2 = True

    def __init__(self, transforms: Iterable[Step]) -> None:
        is_list = isinstance(transforms, Sequence | torch.nn.ModuleList | torch.nn.Sequential)
        if not is_list or not all(map(callable, transforms)):
            raise TypeError(f"transforms must be a sequence of callables, got {transforms!r}")
        self.transforms = list(transforms)

    def __call__(self, image: Any) -> Any:
        for transform in self._branches()[
            self._draw(
                Draws(),
            )
        ]:
            image = transform(image)
        return image

    def _branches(self) -> list[list[Step]]:
        raise NotImplementedError

    def _draw(self, draws: Draws) -> int:
        """The index of the branch to take."""
        raise NotImplementedError


class RandomApply(Branching):
    """Applies all the transforms with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Step], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = checks.probability(p)

    def _branches(self) -> list[list[Step]]:
        return [[], self.transforms]

    def _draw(self, draws: Draws) -> int:
        return draws.chance(self.p, or_equal=not self._draws_as_v2)


class RandomChoice(Branching):
    """Applies one of the transforms, picked with the weights `p`, or evenly."""

    def __init__(self, transforms: Iterable[Step], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        if not self.transforms:
            raise ValueError("transforms must not be empty")
        self.p = None if p is None else checks.numbers("p", p, len(self.transforms))
        if self.p and (min(self.p) < 0 or not math.fsum(self.p)):
            raise ValueError(f"p must have no negative weight and one above zero, got {p!r}")

    def _branches(self) -> list[list[Step]]:
        return [[transform] for transform in self.transforms]

    def _draw(self, draws: Draws) -> int:
        return draws.pick(len(self.transforms), self.p, self._draws_as_v2)
