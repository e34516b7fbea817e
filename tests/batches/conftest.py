"""A test that takes `cuda` or `mps` runs on the simulated device, and on a real one if present."""

import pytest
import torch

from ..pictures import make_folder
from .simulation import simulate


def _simulated(kind):
    with simulate(kind) as machine:
        yield machine
    assert not machine.faults


def _simulated_or_real(request, kind):
    if request.param == "simulated":
        yield from _simulated(kind)
    elif torch.get_device_module(kind).is_available():
        yield None
    else:
        pytest.skip(f"needs a real {kind.upper()} device")


@pytest.fixture
def machine():
    """The simulated CUDA machine alone, for what only it can show."""
    yield from _simulated("cuda")


@pytest.fixture(params=["simulated", "hardware"])
def cuda(request):
    yield from _simulated_or_real(request, "cuda")


@pytest.fixture(params=["simulated", "hardware"])
def mps(request):
    yield from _simulated_or_real(request, "mps")


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("pictures"), count=38)
