"""Builds the C kernel where it can. Without it the package still installs, and says so in use."""

import os
import sys
import sysconfig
from configparser import ConfigParser
from glob import glob
from pathlib import Path

from setuptools import Extension, setup

PREFIXES = [
    os.environ.get("JPEG_TURBO_PREFIX"),
    sys.prefix,  # conda
    "/opt/homebrew/opt/jpeg-turbo",
    "/usr/local/opt/jpeg-turbo",  # Homebrew on Intel
    "/opt/local",  # MacPorts
    "/opt/libjpeg-turbo",  # the project's own packages
    "/home/linuxbrew/.linuxbrew/opt/jpeg-turbo",
]


def find_jpeg_turbo():
    """Extension options for the first prefix that has it. Else the compiler's paths serve."""
    for prefix in map(Path, filter(None, PREFIXES)):
        header = prefix / "include" / "jpeglib.h"
        if not header.is_file() or b"jpeg_crop_scanline" not in header.read_bytes():
            continue
        for folder in (prefix / "lib64", prefix / "lib"):
            if any(folder.glob("libjpeg.*")):
                return {
                    "include_dirs": [str(header.parent)],
                    "library_dirs": [str(folder)],
                    "extra_link_args": [f"-Wl,-rpath,{folder}"],
                }
    return {}


def requirements_override():
    """OpenCV has no wheel for free-threaded Python, and no environment marker tells that apart."""
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return {}
    config = ConfigParser()
    config.read("setup.cfg")
    wanted = config["options"]["install_requires"].split()
    return {"install_requires": [each for each in wanted if not each.startswith("opencv")]}


kernel = Extension(
    "threadloader.vision._kernel",
    sources=sorted(glob("threadloader/vision/csrc/*.c")),
    depends=sorted(glob("threadloader/vision/csrc/*.h")),
    libraries=["jpeg", "m"],
    # A fused multiply-add would round the filter weights differently from one machine to the next.
    # Without floating-point traps the compiler may vectorise loops that choose between results.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"],
    optional=not os.environ.get("THREADLOADER_REQUIRE_KERNEL"),
    **find_jpeg_turbo(),
)

setup(ext_modules=[kernel], **requirements_override())
