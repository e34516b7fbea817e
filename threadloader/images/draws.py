"""Has the kernel make torch's draws, on the state of a torch.Generator.

A call to torch takes microseconds and hands the GIL over, and a crop makes five.
"""

import random
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from ..interrupts import SafeLock
from ..isolation.current import RandomStreams, current
from ..transforms.draws import Draws, exp
from ..transforms.operations import Size
from .kernel import error_for

with suppress(ImportError):  # then no plan is made
    from . import _kernel

Drawn = tuple[bytes, Size, int]  # a program, the size that it gives, and a bit for each opcode

_WORDS = 624  # in the state, whose bytes 8 to 11 count them down
_sharing = SafeLock()


class _DefaultGenerator:
    """Lends the state of the program's own generator, as a worker's streams do."""

    python = random

    def __init__(self) -> None:
        self._state: Any = None

    def lend_state(self) -> np.ndarray:
        if self._state is None:
            self._tensor = torch.default_generator.get_state()
            self._state = self._tensor.numpy()
        return self._state

    def settle(self) -> None:
        if self._state is not None:
            torch.default_generator.set_state(self._tensor)
            self._state = None

    @property
    def torch(self) -> "torch.Generator":
        self.settle()
        return torch.default_generator


def unshared_streams() -> Any:
    """The calling thread's generators, or None if other threads may be drawing from them."""
    if current.streams or threading.current_thread() is not threading.main_thread():
        return current.streams
    return _DefaultGenerator()


class KernelDraws(Draws):
    """Draws from these streams, or else from the program's generators. Call `finish` at the end."""

    def __init__(self, streams: RandomStreams | None) -> None:
        own = streams or unshared_streams()
        self._streams: Any = own or _DefaultGenerator()
        self._is_shared = own is None

    def finish(self) -> None:
        self._streams.settle()

    def generator(self) -> torch.Generator:
        return self._streams.torch

    def python(self) -> Any:
        return self._streams.python

    def seed(self, seed: int) -> None:
        _kernel.seed(self._streams.lend_state(), seed)

    def uniform(self, low: float, high: float) -> float:
        if self._is_shared:
            return super().uniform(low, high)
        return _kernel.uniform(self._streams.lend_state(), flavour() or 0, low, high)

    def up_to(self, most: int) -> int:
        return (
            super().up_to(most)
            if self._is_shared
            else _kernel.up_to(self._streams.lend_state(), most)
        )

    def program(self, stage: Any, size: Size, name: str = "the image") -> Drawn:
        """Draws one image's program from a plan's `Instructions`."""
        if stage.is_random and self._is_shared:
            return _beside_others(lambda state: draw_program(stage.code, size, state, name))
        state = self._streams.lend_state() if stage.is_random else None
        return draw_program(stage.code, size, state, name)

    def programs(self, stage: Any, size: Size, count: int) -> list[bytes]:
        """Those of so many images of one size."""
        if not stage.is_random:
            return [self.program(stage, size)[0]] * count
        if self._is_shared:
            return [self.program(stage, size)[0] for _ in range(count)]
        state = self._streams.lend_state()
        return [draw_program(stage.code, size, state)[0] for _ in range(count)]


def draw_program(code: bytes, size: Size, state: Any, name: str = "the image") -> Drawn:
    drawn = _kernel.draw(code, size, state, flavour() or 0, exp)
    if isinstance(drawn, int):
        raise error_for(drawn, name)
    return drawn


def _beside_others(draw: Callable[[np.ndarray], Any]) -> Any:
    """Draws from a generator that other threads use too. Setting its state could undo their draws,
    so it is advanced instead."""
    with _sharing:
        state = torch.default_generator.get_state().numpy()
        left = state[8:12].view(np.int32)
        before = int(left[0])
        try:
            return draw(state)
        finally:
            torch.rand((before - int(left[0])) % _WORDS, dtype=torch.float32, device="cpu")


@cache
def flavour() -> int | None:
    """How this build of torch rounds its draws, as in csrc/twister.h. None if no way agrees."""
    return next(filter(_agrees, range(4)), None)


def _agrees(flavour: int) -> bool:
    generator = torch.Generator().manual_seed(1)
    state, seed = generator.get_state().numpy(), 3 << 40 | 7
    try:
        _kernel.seed(state, seed)
        generator.manual_seed(seed)
        for low, high in [(0.08, 0.9), (1, 1 + 3e-7)] * 40:
            theirs = torch.empty(1, dtype=torch.float32, device="cpu")
            theirs.uniform_(low, high, generator=generator)
            if _kernel.uniform(state, flavour, low, high) != theirs.item():
                return False
        whole = torch.randint(1 << 27, (_WORDS,), device="cpu", generator=generator).tolist()
        is_same = whole == [_kernel.up_to(state, (1 << 27) - 1) for _ in whole]
    except ValueError:  # a state of another form
        return False
    return is_same and np.array_equal(state, generator.get_state().numpy())
