"""Seeded work for the kernel, which every instruction set and every build must do alike."""

import struct
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from tests.images.rendering import (
    SAMPLINGS,
    assemble,
    drawn,
    random_crops,
    random_effect,
    sampled_jpeg,
)
from tests.pictures import MEAN, STD, encode, picture
from threadloader import transforms
from threadloader.images import kernel
from threadloader.images.kernel import IDENTITY_TABLE
from threadloader.images.planning import Fidelity, make_plan
from threadloader.images.program import Opcode


class Case(NamedTuple):
    source: np.ndarray | bytes | kernel.Scanlines
    program: list
    size: tuple[int, int]
    table: np.ndarray = IDENTITY_TABLE
    channels: int = 3
    channels_last: bool = True
    reduced_decode: bool = False

    def run(self):
        """The values, of shape (C, H, W) or (H, W, C)."""
        plane = self.size[::-1]
        shape = (*plane, self.channels) if self.channels_last else (self.channels, *plane)
        out = np.zeros(shape, self.table.dtype)
        how = self.channels_last, self.table, kernel.Options(reduced_decode=self.reduced_decode)
        kernel.render((self.source,), (assemble(self.program),), out, *how)
        return out

    def for_driver(self):
        program, source, shape = assemble(self.program), self.source, (0, 0)
        if is_png := type(source) is kernel.Scanlines:
            source, *shape = source
        elif type(source) is np.ndarray:
            shape = np.atleast_3d(source).shape[1:]
        source = bytes(source)
        head = len(program), len(source), *shape, *self.size, self.channels, self.channels_last
        head += self.table.itemsize, self.table is IDENTITY_TABLE, self.reduced_decode, is_png
        return struct.pack("12i", *head) + program + self.table.tobytes() + source


def outputs(rng):
    """Tables of every width, arbitrary and of real recipes, in every layout."""
    tables = [IDENTITY_TABLE]
    for width in (1, 2, 4, 8):
        tables.append(rng.integers(0, 256, (3, 256 * width), dtype=np.uint8).view(f"u{width}"))
    for dtype in (torch.float16, torch.float32):
        steps = [transforms.PILToTensor(), transforms.ConvertImageDtype(dtype)]
        recipe = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
        tables.append(make_plan([recipe], "RGB", None, Fidelity.VALUES).table.raw)
    for table in tables:
        yield from [(table, 3, False), (table, 3, True)]
    yield from [(table, 1, False) for table in tables[:4]]
    yield IDENTITY_TABLE, 4, True


@cache
def pixel_cases():
    """The widths reach every remainder of a vector loop; the filters grow to 800 taps."""
    rng, found = np.random.default_rng(0), []
    for output, width in product([*outputs(rng)], [*range(1, 35), 63, 64, 65, 150, 224]):
        size = width, int(rng.integers(1, 41))
        source = picture(*rng.integers(1, rng.choice([12, 60, 200]), 2), seed=len(found))
        moves = [
            (Opcode.FLIP, False),
            (Opcode.FLIP, True),
            (Opcode.TRANSPOSE,),
            (Opcode.PAD, *rng.integers(0, 6, 4), rng.integers(4), rng.integers(1 << 24)),
            (Opcode.RANDOM_AREA, 0.3, 1, 0.5, 2, -0.69, 0.69),
        ]
        plan = [moves[each] for each in rng.integers(0, len(moves), rng.integers(4))]
        program = [drawn(plan, source.size, seed=len(found))]
        program += [(Opcode.RESIZE, *size, rng.integers(9), rng.integers(7))]
        program += [random_effect(rng, size) for _ in range(rng.integers(3))]
        # Stretched to black and white, so that a bicubic filter overshoots at both ends.
        pixels = (np.asarray(source).astype(int) * 9 // 8 - 16).clip(0, 255).astype(np.uint8)
        pixels = pixels[..., [[0, 1, 2], [0, 1, 2, 0], 0][rng.integers(3)]].copy()
        found.append(Case(pixels, program + moves[: rng.integers(3)], size, *output))
    for channels, width in product([1, 3, 4], [1, 2, 33]):
        rows = rng.integers(0, 256, (40, 1 + width * channels), dtype=np.uint8)
        rows[:, 0] %= 5
        found.append(Case(kernel.Scanlines(bytearray(rows), width, channels), [], (width, 40)))
    return found


@cache
def jpeg_cases():
    """Crops of files of every sampling and coding, and of damaged ones; and reduced decodes."""
    files = [
        sampled_jpeg(75, 59, factors, restart, interleaved)
        for factors in SAMPLINGS.values()
        for restart, interleaved in [(0, True), (3, True), (0, False)]
    ]
    codings = [{}, {"optimize": True}, {"progressive": True}]
    for seed, (mode, chroma, quality, coding) in enumerate(
        product(["RGB", "L"], range(3), [20, 90, 100], codings)
    ):
        image = picture(131, 97, seed).convert(mode)
        files.append(data := encode(image, subsampling=chroma, quality=quality, **coding))
        if not coding:
            files.append(data[: len(data) - 100] + data[-2:])
    found = []
    for seed, data in enumerate(files):
        for crop in random_crops(kernel.jpeg_size(data), 3, seed):
            found.append(Case(data, [(Opcode.CROP, *crop)], crop[2:]))
        size = 4 + seed % 9, 3 + seed % 9
        found.append(Case(data, [(Opcode.RESIZE, *size, 2)], size, reduced_decode=True))
    return found
