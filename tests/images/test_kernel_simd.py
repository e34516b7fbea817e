"""Every instruction set of this processor gives the same bytes."""

import platform

import numpy as np
import pytest
import torch

from tests.images.cases import jpeg_cases, pixel_cases
from tests.images.rendering import needs_kernel
from tests.pictures import picture
from threadloader.images import kernel
from threadloader.images.kernel import IDENTITY_TABLE

pytestmark = needs_kernel


def test_the_fastest_instruction_set_is_in_use():
    offered = kernel._kernel.instruction_sets()
    assert (offered[0], offered[-1]) == (kernel.INSTRUCTION_SET, "scalar")
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert len(offered) > 1 or not (has_avx2 or platform.machine() in ("aarch64", "arm64"))


@pytest.mark.parametrize("cases", [pixel_cases, jpeg_cases])
def test_each_looks_up_the_scalar_codes_pixels(cases, monkeypatch):
    for case in cases():
        monkeypatch.setattr(kernel, "INSTRUCTION_SET", "scalar")
        levels = case._replace(table=IDENTITY_TABLE, channels=3, channels_last=False).run()
        planes = [values[each] for values, each in zip(case.table, levels, strict=True)]
        planes = [*planes, np.full_like(planes[0], 255)][: case.channels]
        expected = np.stack(planes, -1 if case.channels_last else 0)
        for name in kernel._kernel.instruction_sets():
            monkeypatch.setattr(kernel, "INSTRUCTION_SET", name)
            assert np.array_equal(case.run(), expected), (name, case.program)


@pytest.mark.parametrize("name", [] if kernel.MISSING else kernel._kernel.instruction_sets())
@pytest.mark.parametrize("width", [224, 203])
@pytest.mark.parametrize("value_bytes", [1, 2, 4])
def test_a_batch_that_is_written_past_the_cache(name, width, value_bytes, monkeypatch):
    pixels, count = np.asarray(picture(width, 200)), 80 // value_bytes
    table = np.random.default_rng(0).integers(0, 256, (3, 256 * value_bytes), dtype=np.uint8)
    table = table.view(f"u{value_bytes}")
    expected = np.stack([table[channel][pixels[..., channel]] for channel in range(3)])
    memory = torch.zeros(count * expected.nbytes, dtype=torch.uint8)  # aligned to 64 bytes
    out = np.frombuffer(memory.numpy().data, table.dtype).reshape(count, *expected.shape)
    monkeypatch.setattr(kernel, "INSTRUCTION_SET", name)
    kernel.render((pixels,) * count, (b"",) * count, out, False, table)
    assert (out == expected).all()
