"""Translates our transforms into the instructions of a plan, from which the kernel draws."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ..transforms import geometry
from ..transforms.augmentation import Augmentation, ColorJitter, RandomErasing
from ..transforms.automatic import FromMenu, RandAugment
from ..transforms.draws import Draws, limit_of, logarithms
from ..transforms.operations import (
    BORDERS,
    InterpolationMode,
    Padding,
    Size,
    levels_of,
    pillow_filter,
)
from . import effects
from .image import DeferredImage
from .program import (
    COARSE_WEIGHTS,
    INSTRUCTION_BYTES,
    LUMA,
    MAX_ARGUMENT,
    TORCH_NEAREST,
    Opcode,
    encode,
    encode_colour,
    pillow_rounding,
)
from .recognise import NotNative

_MOST_FACTOR = 1e6
_MOST_OUTCOMES = 2000
_MOST_WARPED_SIDE = 2048  # beyond that, a warp may be Pillow's to make


def padding(sides: Padding, least: Size | None = None) -> bytes:
    how = BORDERS.index(sides.border), encode_colour(*levels_of(sides.fill, 3))
    if least is None:
        return _whole(Opcode.PAD, *sides[:4], *how)
    return _whole(Opcode.PAD_TO, *sides[:4], *how, *least)


@cache
def resize_filter(interpolation: Any, on_tensor: bool) -> tuple[int, int]:
    """The filter and the rounding, for a resize instruction."""
    if not on_tensor:
        return pillow_filter(interpolation), pillow_rounding()
    floors = InterpolationMode(interpolation) is InterpolationMode.NEAREST
    return TORCH_NEAREST if floors else pillow_filter(interpolation), COARSE_WEIGHTS


def for_geometry(step: geometry.Geometry, on_tensor: bool) -> bytes:
    size: Any = step._size_after(None)
    how = resize_filter(getattr(step, "interpolation", 0), on_tensor)
    match step:
        case geometry.Resize() if size:
            return _whole(Opcode.RESIZE, *size, *how)
        case geometry.Resize():
            return _whole(Opcode.RESIZE_SHORT, step._wanted()[0], step.max_size or 0, *how)
        case geometry.CenterCrop():
            return _whole(Opcode.CENTER_CROP, *size)
        case geometry.Pad():
            return padding(step._padding())
        case geometry.RandomCrop():
            crop = _whole(Opcode.RANDOM_CROP, *size, type(step) is geometry.RandomCropV2)
            return b"".join(padding(*each) for each in step._paddings()) + crop
        case geometry.RandomResizedCrop() if max(*step.scale, *step.ratio) < _MOST_FACTOR:
            area = encode(Opcode.RANDOM_AREA, *step.scale, *step.ratio, *logarithms(*step.ratio))
            return area + _whole(Opcode.RESIZE, *size, *how)
        case geometry.RandomHorizontalFlip() | geometry.RandomVerticalFlip():
            return by_chance(limit_of(step.p, False), encode(Opcode.FLIP, step._vertical))
    raise NotNative("a setting is huge")


def _whole(code: Opcode, *numbers: float) -> bytes:
    if not all(0 <= number < MAX_ARGUMENT // 4 and number % 1 == 0 for number in numbers):
        raise NotNative("a size or padding is negative, fractional or huge")
    return encode(code, *numbers)


def by_chance(limit: float, instructions: bytes) -> bytes:
    return _branches(encode(Opcode.CHANCE, limit), [b"", instructions])


def _branches(chooser: bytes, branches: Sequence[bytes]) -> bytes:
    """`chooser` lands on one of a row of jumps, each to its branch, which jumps to the end."""
    lengths = [len(branch) // INSTRUCTION_BYTES + 1 for branch in branches]
    jumps, bodies, before, after = [], [], 0, sum(lengths)
    for number, (branch, length) in enumerate(zip(branches, lengths, strict=True)):
        after -= length
        jumps.append(encode(Opcode.SKIP, len(branches) - 1 - number + before))
        bodies.append(branch + encode(Opcode.SKIP, after))
        before += length
    return b"".join([chooser, *jumps, *bodies])


def for_augmentation(step: Augmentation, size: Size | None, on_tensor: bool) -> bytes | None:
    """None if its draws have to be made in Python. `size` is that of every image, if they agree."""
    if type(step) is ColorJitter:
        spans = [
            each or (1, 0) for each in (step.brightness, step.contrast, step.saturation, step.hue)
        ]
        is_plain = not on_tensor and max(map(max, spans)) < _MOST_FACTOR
        return encode(Opcode.JITTER, *np.ravel(spans), *LUMA) if is_plain else None
    if type(step) is RandomErasing:
        return None
    if isinstance(step, FromMenu) and not (size and max(size) <= _MOST_WARPED_SIDE):
        return None
    return _every_outcome(step, size or (1, 1), on_tensor)


class _Unlisted(Exception):
    """The outcomes are too many, or not all instructions."""


class _Undecided(Exception):
    """Carries the instruction that makes the next draw, and its number of results."""


class _Scripted(Draws):
    """Gives the results in `script` for a step's draws, and stops at the first one after them."""

    def __init__(self, script: Sequence[int]) -> None:
        self._results = iter(script)

    def _next(self, chooser: bytes, count: int) -> int:
        if (result := next(self._results, None)) is None:
            raise _Undecided(chooser, count)
        return result

    def up_to(self, most: int) -> int:
        return self._next(encode(Opcode.PICK, most + 1), most + 1)

    def is_below(self, limit: float) -> bool:
        return bool(self._next(encode(Opcode.CHANCE, limit), 2))

    def generator(self) -> Any:
        raise _Unlisted


def _every_outcome(step: Augmentation, size: Size, on_tensor: bool) -> bytes | None:
    """Tries all results of a step's draws, and returns them as a tree of instructions."""
    draw, repeats = (step._draw_one, step.num_ops) if type(step) is RandAugment else (step._draw, 1)
    budget = iter(range(_MOST_OUTCOMES))

    def explore(script: tuple[int, ...]) -> bytes:
        if next(budget, None) is None:
            raise _Unlisted
        try:
            return _instructions_for(draw(_Scripted(script), size, 3), size, on_tensor)
        except _Undecided as undecided:
            chooser, count = undecided.args
        return _branches(chooser, [explore((*script, result)) for result in range(count)])

    try:
        return explore(()) * repeats
    except _Unlisted:
        return None


def _instructions_for(drawn: Sequence[Any], size: Size, on_tensor: bool) -> bytes:
    image = DeferredImage(b"", size)
    for effect in drawn:
        if effects.needs_pixels(effect, on_tensor):
            raise _Unlisted
        image = effects.apply(effect, image, on_tensor)
    if (image.mode, image.size) != ("RGB", size):
        raise _Unlisted
    # A step that returns a copy must not seem to return its input.
    return image.flatten()[1] or encode(Opcode.CROP, 0, 0, *size) * bool(drawn)
