"""Builds the C kernel where it can. Without it the package still installs, and says so in use."""

import os
import shutil
import sys
import sysconfig
from configparser import ConfigParser
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOR_WINDOWS = sysconfig.get_platform().startswith("win")  # in a cross build too
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))  # which has no stable ABI
MULTIARCH = sysconfig.get_config_var("MULTIARCH") or ""

PREFIXES = [
    sys.prefix,  # conda
    f"{sys.prefix}/Library",  # conda on Windows
    "C:/libjpeg-turbo64",  # the project's own installer
    "/opt/homebrew/opt/jpeg-turbo",
    "/usr/local/opt/jpeg-turbo",  # Homebrew on Intel
    "/opt/local",  # MacPorts
    "/opt/libjpeg-turbo",  # the project's own packages
    "/home/linuxbrew/.linuxbrew/opt/jpeg-turbo",
    "/usr/local",
    "/usr",
]

MSVC_FLAGS = ["/O2", "/std:c11", "/fp:precise"]
GCC_FLAGS = [
    "-O3",
    "-ffp-contract=off",  # or the filter weights would round differently between machines
    "-fno-trapping-math",  # lets the compiler vectorise loops that choose between results
    "-fvisibility=hidden",
    "-Werror=implicit-function-declaration",  # such as one from outside the stable ABI
]
# On Windows GCC spills AVX registers with aligned moves, to a stack that it has not aligned.
MINGW_FLAGS = ["-Wa,-muse-unaligned-vector-move"]


def find_jpeg_turbo(library_names):
    """The headers and the library in the first prefix that has them, or None."""
    chosen = os.environ.get("JPEG_TURBO_PREFIX")
    for prefix in map(Path, [chosen] if chosen else PREFIXES):
        main = prefix / "include" / "jpeglib.h"
        if not main.is_file() or b"jpeg_crop_scanline" not in main.read_bytes():
            continue
        configs = [
            path for each in (MULTIARCH, "") for path in main.parent.glob(f"./{each}/jconfig*.h")
        ]
        for folder in (prefix / "lib" / MULTIARCH, prefix / "lib64", prefix / "lib"):
            for library in (folder / name for name in library_names):
                if library.is_file():
                    return [main, main.with_name("jmorecfg.h"), *configs], library.absolute()
    if chosen:
        sys.exit(f"JPEG_TURBO_PREFIX={chosen} lacks libjpeg-turbo's jpeglib.h or its library")
    return None


class BuildKernel(build_ext):
    def run(self):
        # Python would prefer a kernel that an earlier build named for this very release.
        name = f"threadloader/images/_kernel{sysconfig.get_config_var('EXT_SUFFIX')}"
        for root in [self.build_lib, "."] if self.inplace else [self.build_lib]:
            Path(root, name).unlink(missing_ok=True)
        super().run()

    def build_extension(self, kernel):
        # Windows has no search path to record in a module, so static libraries come first there.
        if self.compiler.compiler_type == "msvc":
            flags, names = MSVC_FLAGS, ["jpeg-static.lib", "jpeg.lib"]
            kernel.extra_link_args = ["/NODEFAULTLIB:libcmt"]  # the static library asks for it
        elif FOR_WINDOWS:
            flags, names = GCC_FLAGS + MINGW_FLAGS, ["libjpeg.a", "jpeg.lib"]
        else:
            flags, names = GCC_FLAGS, ["libjpeg.so", "libjpeg.dylib", "libjpeg.a"]
            kernel.libraries = ["m"]
        kernel.extra_compile_args = flags
        if found := find_jpeg_turbo(names):
            self.use_jpeg(kernel, *found)
        else:
            kernel.libraries.append("jpeg")  # from the compiler's own paths
        super().build_extension(kernel)

    def use_jpeg(self, kernel, headers, library):
        """Makes these files win over any other libjpeg, such as one in conda's compiler flags."""
        # Copies, because GCC will not move a system folder up its search order.
        folder = Path(self.build_temp, "libjpeg-turbo")
        folder.mkdir(parents=True, exist_ok=True)
        for header in headers:
            shutil.copyfile(header, folder / header.name)
        kernel.extra_objects = [str(library)]
        if FOR_WINDOWS:
            kernel.include_dirs = [str(folder)]
        else:
            command = self.compiler.compiler_so
            first_flag = next(at for at, word in enumerate(command) if word.startswith("-"))
            command.insert(first_flag, f"-I{folder}")
            kernel.extra_link_args = [f"-Wl,-rpath,{library.parent}"]


def requirements_without_opencv():
    """OpenCV has no wheel for free-threaded Python, and no environment marker tells that apart."""
    config = ConfigParser()
    config.read("setup.cfg")
    wanted = config["options"]["install_requires"].split()
    return [each for each in wanted if not each.startswith("opencv")]


extension = Extension(
    "threadloader.images._kernel",
    sources=sorted(glob("threadloader/images/csrc/*.c")),
    depends=sorted(glob("threadloader/images/csrc/*.h")),
    optional=not os.environ.get("THREADLOADER_REQUIRE_KERNEL"),
    # This only names the file, which a cross build does itself.
    py_limited_api=not FREE_THREADED and "SETUPTOOLS_EXT_SUFFIX" not in os.environ,
    # On Windows, Python's headers do not know that they are free-threaded.
    define_macros=[("Py_GIL_DISABLED", "1") if FREE_THREADED else ("Py_LIMITED_API", "0x030B0000")],
)

if FREE_THREADED:
    variant = {"install_requires": requirements_without_opencv()}
else:
    variant = {"options": {"bdist_wheel": {"py_limited_api": "cp311"}}}

setup(ext_modules=[extension], cmdclass={"build_ext": BuildKernel}, **variant)
