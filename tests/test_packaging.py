"""Every way to install gives a package that works outside the checkout. No network is used."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import threadloader
from tests.images.rendering import needs_kernel

pytest.importorskip("build")

CHECKOUT = Path(__file__).parents[1]
# patchelf lies beside the interpreter, in an environment that need not be active.
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


def run(*command, cwd, **variables):
    environment = os.environ | {"PATH": PATH, "THREADLOADER_REQUIRE_KERNEL": ""} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_use(requirement, folder, *flags, **variables):
    options = "-q --no-deps --no-index --no-build-isolation --no-cache-dir --target site"
    pip = sys.executable, "-m", "pip", "install", *options.split()
    run(*pip, requirement, cwd=folder, **variables)
    script = shutil.copy(CHECKOUT / "tests" / "installed.py", folder)
    path = os.pathsep.join([str(folder / "site"), os.environ.get("PYTHONPATH", "")])
    output = run(sys.executable, script, *flags, cwd=folder, PYTHONPATH=path)
    assert str(folder / "site" / "threadloader") in output
    return output


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that no build leaves anything in the checkout."""
    unwanted = shutil.ignore_patterns(
        ".*", "*.so", "*.egg-info", "build", "data", "dist", "site", "wheelhouse"
    )
    return shutil.copytree(CHECKOUT, tmp_path_factory.mktemp("source") / "copy", ignore=unwanted)


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """The source distribution, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=source)
    return {path.suffix: path for path in folder.iterdir()}


@needs_kernel
def test_from_a_wheel(dist, tmp_path):
    install_and_use(dist[".whl"], tmp_path, "--kernel")
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert "-cp311-abi3-" in dist[".whl"].name
    command = tmp_path / "site" / "bin" / "threadloader", "--version"
    version = run(*command, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert version.startswith(f"threadloader {threadloader.__version__}, with the native kernel")


@needs_kernel
def test_from_a_source_distribution_where_the_flags_lead_to_another_libjpeg(dist, tmp_path):
    """As conda's do, in an environment that has IJG's."""
    (other := tmp_path / "other").mkdir()
    for name in ("jpeglib.h", "jconfig.h", "jmorecfg.h", "libjpeg.so"):
        (other / name).write_text("#error the wrong libjpeg")
    flags = {"CFLAGS": f"-I{other}", "LDFLAGS": f"-L{other}"}
    install_and_use(dist[".gz"], tmp_path, "--kernel", **flags)


@pytest.mark.skipif(not Path("/etc/debian_version").exists(), reason="needs Debian's layout")
def test_a_chosen_prefix_may_have_debians_layout(source, tmp_path):
    arguments = "setup.py", "build_ext", "--build-temp", tmp_path, "--build-lib", tmp_path
    commands = run(
        sys.executable, *arguments, cwd=source, JPEG_TURBO_PREFIX="/usr", CC="echo", LDSHARED="echo"
    )
    assert f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/libjpeg.so" in commands
    assert (tmp_path / "libjpeg-turbo" / "jconfig.h").is_file()


def test_a_chosen_prefix_without_libjpeg_turbo_fails_the_install(dist, tmp_path):
    with pytest.raises(AssertionError, match="JPEG_TURBO_PREFIX=.* lacks libjpeg-turbo's"):
        install_and_use(dist[".gz"], tmp_path, JPEG_TURBO_PREFIX=str(tmp_path))


def test_a_kernel_of_an_older_build_is_not_left_to_shadow_the_new_one(source, tmp_path):
    old = tmp_path / "threadloader" / "images" / f"_kernel{EXTENSION_SUFFIXES[0]}"
    old.parent.mkdir(parents=True)
    old.touch()
    arguments = "setup.py", "build_ext", "--build-temp", tmp_path, "--build-lib", tmp_path
    run(sys.executable, *arguments, cwd=source, CC="echo", LDSHARED="echo")
    assert not old.exists()


def test_the_source_distribution_has_what_the_tests_need(dist):
    with tarfile.open(dist[".gz"]) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"LICENSE", "tests/images/driver.c", "tests/order/state_v1.pt"} <= names


@needs_kernel
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    shutil.copy(CHECKOUT / ".gitignore", repository)
    git = "git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false"
    for action in ("init", "add .", "commit -m test"):
        run(*git.split(), *action.split(), cwd=repository)
    install_and_use(f"git+{repository.as_uri()}", tmp_path, "--kernel")


@pytest.mark.parametrize("missing", ["compiler", "headers"])
def test_without_build_tools_it_works_and_says_what_is_missing(dist, missing, tmp_path):
    for name in ("include/jpeglib.h", "include/jmorecfg.h", "lib/libjpeg.a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("#error jpeg_crop_scanline")
    broken = {"JPEG_TURBO_PREFIX": str(tmp_path)}
    variables = {"CC": "no-such-compiler"} if missing == "compiler" else broken
    assert "libjpeg-turbo's headers" in install_and_use(dist[".gz"], tmp_path, **variables)


@needs_kernel
def test_a_repaired_wheel_carries_libjpeg_turbo(dist, tmp_path):
    pytest.importorskip("auditwheel")
    run(sys.executable, "-m", "auditwheel", "repair", dist[".whl"], cwd=tmp_path)
    (wheel,) = (tmp_path / "wheelhouse").iterdir()
    assert "threadloader.libs/libjpeg" in install_and_use(wheel, tmp_path, "--kernel")
    (kernel,) = (tmp_path / "site").glob("threadloader/images/_kernel*.so")
    linked = [line for line in run("ldd", kernel, cwd=tmp_path).splitlines() if "jpeg" in line]
    assert len(linked) == 1 and str(tmp_path) in linked[0]
