"""The whole kernel, built apart from Python: for another processor, and with a faulty decoder."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.images.cases import jpeg_cases, pixel_cases
from tests.images.rendering import needs_kernel
from threadloader.images import kernel

pytestmark = [needs_kernel, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

SOURCES = Path(kernel.__file__).with_name("csrc")
CROSS = Path(sys.prefix, "cross", "usr")  # where .ci/cross unpacks libjpeg-turbo
VECTORS = {"aarch64": "neon", "x86_64": "avx2"}


def build(compiler, sources, flags, driver):
    files = [each for each in sources.glob("*.c") if "PyObject" not in each.read_text()]
    flags = ["-std=gnu11", "-ffp-contract=off", "-fno-trapping-math", f"-I{sources}", *flags]
    libraries = ["-pthread", "-ljpeg", "-lm"]
    main = Path(__file__).with_name("driver.c")
    subprocess.run([compiler, *flags, *files, main, *libraries, "-o", driver], check=True)
    return driver


def assert_same_bytes(command, cases, uses_own_decoder):
    given = b"".join(case.for_driver() for case in cases)
    theirs = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout
    assert theirs[0] == uses_own_decoder
    at = 1
    for number, case in enumerate(cases):
        ours = case.run().ravel()
        assert np.array_equal(np.frombuffer(theirs, ours.dtype, ours.size, at), ours), number
        at += ours.nbytes
    assert at == len(theirs)


@pytest.mark.parametrize("processor", sorted(VECTORS.keys() - {platform.machine()}))
def test_another_processor_gives_the_same_bytes(processor, tmp_path):
    target = f"{processor}-linux-gnu"
    compiler, emulator, library = f"{target}-gcc", f"qemu-{processor}", CROSS / "lib" / target
    if not (shutil.which(compiler) and shutil.which(emulator) and library.exists()):
        pytest.skip(f"needs {compiler}, {emulator} and its libjpeg-turbo: run .ci/cross")
    flags = ["-O3", "-static", f"-I{CROSS}/include", f"-I{CROSS}/include/{target}", f"-L{library}"]
    driver = build(compiler, SOURCES, flags, tmp_path / "driver")
    for name in (VECTORS[processor], "scalar"):
        command = [emulator, "-cpu", "max", driver, name]
        assert_same_bytes(command, pixel_cases() + jpeg_cases(), uses_own_decoder=True)


def test_a_decoder_that_differs_from_libjpegs_is_not_used(tmp_path):
    if not (shutil.which("gcc") and Path("/usr/include/jpeglib.h").exists()):
        pytest.skip("needs gcc and the system's libjpeg-turbo")
    faulty = shutil.copytree(SOURCES, tmp_path / "csrc")
    right = (SOURCES / "huffman.c").read_text()
    wrong = right.replace("0,  1,  8,  16,", "0,  8,  1,  16,")  # two coefficients change places
    assert wrong != right
    (faulty / "huffman.c").write_text(wrong)
    driver = build("gcc", faulty, ["-O0"], tmp_path / "driver")
    assert_same_bytes([driver, "scalar"], jpeg_cases(), uses_own_decoder=False)
