"""Every instruction set gives the same bytes, those of other processors under emulation."""

import platform
import shutil
import struct
import subprocess
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.pictures import MEAN, STD, picture
from tests.vision.rendering import assemble, needs_kernel, random_effect
from threadloader import transforms
from threadloader.vision import kernel
from threadloader.vision.kernel import IDENTITY_TABLE
from threadloader.vision.pipeline import make_stages
from threadloader.vision.program import Opcode

pytestmark = needs_kernel

SOURCES = Path(kernel.__file__).with_name("csrc")
HOST = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
VECTORS = {"aarch64": "neon", "x86_64": "avx2"}


class Case(NamedTuple):
    pixels: np.ndarray
    program: list
    size: tuple[int, int]
    table: np.ndarray
    channels_last: bool
    key: int

    def run(self, table=None):
        """The values, in the order in which they lie in memory."""
        table, (width, height) = self.table if table is None else table, self.size
        memory = np.zeros(3 * width * height, table.dtype)
        out = memory.reshape((1, height, width, 3) if self.channels_last else (1, 3, height, width))
        how = self.channels_last, table, kernel.Options(key=self.key)
        assert not kernel.render((self.pixels,), (assemble(self.program),), out, *how)
        return memory

    def as_channels(self, memory):
        width, height = self.size
        if self.channels_last:
            return memory.reshape(height, width, 3).transpose(2, 0, 1)
        return memory.reshape(3, height, width)

    def for_driver(self):
        height, width, _ = self.pixels.shape
        program = assemble(self.program)
        head = width, height, len(program), self.table.itemsize, self.channels_last, self.key
        padded = np.pad(self.pixels, [(0, 0), (0, 0), (0, 1)])
        parts = program, self.table.tobytes(), padded.tobytes()
        return struct.pack("6i", *head) + b"".join(parts)


def tables(rng):
    """Of every width: arbitrary ones, and those of real recipes, which a fast path may spot."""
    yield IDENTITY_TABLE
    for width in (1, 2, 4, 8):
        yield rng.integers(0, 256, (3, 256 * width), dtype=np.uint8).view(f"u{width}")
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        steps = [transforms.PILToTensor(), transforms.ConvertImageDtype(dtype)]
        recipe = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
        yield make_stages([recipe])[-1].table_after.raw


@pytest.fixture(scope="module")
def cases():
    """Widths 1 to 40 reach every remainder of a vector loop; the filters grow to 800 taps."""
    rng, found = np.random.default_rng(0), []
    for table, channels_last, width in product([*tables(rng)], [False, True], [*range(1, 41), 224]):
        size = width, int(rng.integers(1, 41))
        source = picture(*rng.integers(1, rng.choice([12, 60, 200]), 2), seed=len(found))
        moves = [
            (Opcode.FLIP, False, 0.5),
            (Opcode.FLIP, True, 0.5),
            (Opcode.TRANSPOSE,),
            (Opcode.PAD, *rng.integers(0, 6, 4), 0, 0, rng.integers(4), rng.integers(1 << 24)),
            (Opcode.RANDOM_AREA, 0.3, 1, 0.5, 2),
        ]
        program = [moves[each] for each in rng.integers(0, len(moves), rng.integers(4))]
        program += [(Opcode.RESIZE, *size, rng.integers(9), rng.integers(3))]
        program += [random_effect(rng, size) for _ in range(rng.integers(3))]
        # Stretched to black and white, so that a bicubic filter overshoots at both ends.
        pixels = (np.asarray(source).astype(int) * 9 // 8 - 16).clip(0, 255).astype(np.uint8)
        found.append(Case(pixels, program + moves[:2], size, table, channels_last, len(found)))
    return found


def test_the_fastest_instruction_set_is_in_use():
    offered = kernel._kernel.instruction_sets()
    assert (offered[0], offered[-1]) == (kernel.INSTRUCTION_SET, "scalar")
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert len(offered) > 1 or not (has_avx2 or HOST == "aarch64")


def test_each_of_this_processor_looks_up_the_scalar_codes_pixels(cases, monkeypatch):
    for case in cases:
        monkeypatch.setattr(kernel, "INSTRUCTION_SET", "scalar")
        levels = case.as_channels(case.run(IDENTITY_TABLE))
        expected = np.stack([values[each] for values, each in zip(case.table, levels, strict=True)])
        for name in kernel._kernel.instruction_sets():
            monkeypatch.setattr(kernel, "INSTRUCTION_SET", name)
            assert np.array_equal(case.as_channels(case.run()), expected), (name, case.program)


@pytest.mark.parametrize("processor", sorted(VECTORS.keys() - {HOST}))
def test_another_processor_gives_the_same_bytes(processor, cases, tmp_path):
    compiler, emulator = f"{processor}-linux-gnu-gcc", f"qemu-{processor}"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip(f"needs {compiler} and {emulator}")
    files = [SOURCES / f"{name}.c" for name in ("geometry", "render", "resample", "scratch")]
    files += [*SOURCES.glob("simd*.c"), Path(__file__).with_name("driver.c")]
    flags = ["-std=gnu11", "-O3", "-ffp-contract=off", "-static", "-pthread", f"-I{SOURCES}"]
    subprocess.run([compiler, *flags, *files, "-lm", "-o", tmp_path / "driver"], check=True)

    for name in (VECTORS[processor], "scalar"):
        command = [emulator, "-cpu", "max", tmp_path / "driver", name]
        given = b"".join(case.for_driver() for case in cases)
        theirs = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout
        at = 0
        for case in cases:
            ours = case.run()
            assert np.array_equal(np.frombuffer(theirs, ours.dtype, ours.size, at), ours), name
            at += ours.nbytes
        assert at == len(theirs)
