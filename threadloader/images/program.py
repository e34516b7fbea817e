"""The format of the kernel's programs. The numbers here mirror csrc/geometry.h."""

import struct
from enum import IntEnum
from functools import cache

import numpy as np
from PIL import Image

from .local import deferring

MAX_INSTRUCTIONS = 64
MAX_ARGUMENT = 1 << 28
MAX_BLUR_RADIUS = 1024
NUMBERS_IN_INSTRUCTION = 12
INSTRUCTION_BYTES = 8 * NUMBERS_IN_INSTRUCTION
COARSE_WEIGHTS = 4  # added to a PassOrder: 16 bits, as in torch's uint8 resize
TORCH_NEAREST = 8  # the other filters have Pillow's numbers
_IS_PILLOW_SIMD = "post" in Image.__version__
# ITU-R 601 out of 65536. Pillow-SIMD keeps one bit less.
LUMA = (19596, 38470, 7470) if _IS_PILLOW_SIMD else (19595, 38470, 7471)


class Opcode(IntEnum):
    CROP = 0
    PAD = 1
    RESIZE = 2
    FLIP = 3
    TRANSPOSE = 4
    TABLE = 5
    BRIGHTNESS = 6
    SATURATION = 7
    CONTRAST = 8
    SHARPNESS = 9
    HUE = 10
    SOLARIZE = 11
    POSTERIZE = 12
    AUTOCONTRAST = 13
    EQUALIZE = 14
    BLUR = 15
    WARP = 16
    GREY = 17
    # The rest are for plans, from which the kernel draws programs.
    CENTER_CROP = 18
    RANDOM_CROP = 19
    PAD_TO = 20
    RESIZE_SHORT = 21
    RANDOM_AREA = 22
    JITTER = 23
    CHANCE = 24
    PICK = 25
    SKIP = 26


class PassOrder(IntEnum):
    WIDTH_FIRST = 0
    UNLESS_VERY_TALL = 1
    BY_REDUCTION = 2


_PACKERS = [
    struct.Struct(f"{count}d{8 * (NUMBERS_IN_INSTRUCTION - count)}x").pack
    for count in range(NUMBERS_IN_INSTRUCTION + 1)
]


def encode(*numbers: float) -> bytes:
    """An instruction, from its opcode and its arguments. A program is instructions in a row."""
    return _PACKERS[len(numbers)](*numbers)


def decode(instruction: bytes) -> tuple[Opcode, list[float]]:
    code, *arguments = struct.unpack_from(f"{NUMBERS_IN_INSTRUCTION}d", instruction)
    return Opcode(int(code)), arguments


def opcodes_in(instructions: bytes) -> set[Opcode]:
    """For instructions that hold no table."""
    return set(map(Opcode, map(int, memoryview(instructions).cast("d")[::NUMBERS_IN_INSTRUCTION])))


def encode_colour(red: int, green: int, blue: int) -> int:
    return red | green << 8 | blue << 16


@cache
def pillow_rounding() -> int:
    """The last argument of a resize that follows the installed Pillow."""
    return pillow_pass_order() + COARSE_WEIGHTS * _IS_PILLOW_SIMD


def pillow_pass_order() -> PassOrder:
    """When the installed Pillow resizes the height first. Its forks make versions a poor guide."""

    def height_goes_first(height: int) -> bool:
        noise = np.random.default_rng(0).integers(0, 256, (height, 6), dtype=np.uint8)
        image, size, cubic = Image.fromarray(noise), (5, height * 2 // 3), Image.Resampling.BICUBIC
        width_first = image.resize((5, height), cubic).resize(size, cubic)
        return image.resize(size, cubic).tobytes() != width_first.tobytes()

    with deferring(False):
        if height_goes_first(90):
            return PassOrder.BY_REDUCTION
        return PassOrder.UNLESS_VERY_TALL if height_goes_first(900) else PassOrder.WIDTH_FIRST
