"""Every way to install gives a package that works outside the checkout. No network is used."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from tests.vision.rendering import needs_kernel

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
    unwanted = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "data", "dist")
    return shutil.copytree(CHECKOUT, tmp_path_factory.mktemp("source") / "copy", ignore=unwanted)


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """The source distribution, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=source)
    return {path.suffix: path for path in folder.iterdir()}


@needs_kernel
@pytest.mark.parametrize("suffix", [".whl", ".gz"])
def test_from_a_wheel_and_a_source_distribution(dist, suffix, tmp_path):
    install_and_use(dist[suffix], tmp_path, "--kernel")


def test_the_source_distribution_has_what_the_tests_need(dist):
    with tarfile.open(dist[".gz"]) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"LICENSE", "tests/vision/driver.c", "tests/epochs/state_v1.pt"} <= names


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
    (tmp_path / "jpeglib.h").write_text("#error jpeglib.h: No such file or directory")
    variables = {"CC": "no-such-compiler"} if missing == "compiler" else {"CFLAGS": f"-I{tmp_path}"}
    assert "libjpeg-turbo's headers" in install_and_use(dist[".gz"], tmp_path, **variables)


@needs_kernel
def test_a_repaired_wheel_carries_libjpeg_turbo(dist, tmp_path):
    pytest.importorskip("auditwheel")
    run(sys.executable, "-m", "auditwheel", "repair", dist[".whl"], cwd=tmp_path)
    (wheel,) = (tmp_path / "wheelhouse").iterdir()
    assert "threadloader.libs/libjpeg" in install_and_use(wheel, tmp_path, "--kernel")
    (kernel,) = (tmp_path / "site").glob("threadloader/vision/_kernel*.so")
    linked = [line for line in run("ldd", kernel, cwd=tmp_path).splitlines() if "jpeg" in line]
    assert len(linked) == 1 and str(tmp_path) in linked[0]
