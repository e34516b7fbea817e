"""Code that the bytecode does not lead to keeps its variables shared, and is watched."""

import functools
import sys
import warnings

import pytest

from tests.isolation.test_variables import Stateful
from tests.loaders import Samples
from threadloader import DataLoader

pytestmark = pytest.mark.skipif(sys.gettrace() is not None, reason="another tool is tracing")

STEP = Stateful()


def step(index):
    return STEP(index)


@functools.singledispatch
def by_type(value):
    raise TypeError


by_type.register(int, step)


def imports_late(dataset, index):
    import imported_late

    return imported_late.load(index)


@pytest.fixture
def late_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "imported_late.py"
    sys.modules.pop("imported_late", None)


@pytest.mark.parametrize(
    "load",
    [
        lambda _, index: globals()["STEP"](index),
        lambda dataset, index: globals()[dataset.name](index),
        lambda _, index: by_type(index),
    ],
)
def test_a_change_is_named_before_the_first_batch(load):
    with pytest.warns(UserWarning, match="change the global STEP"):
        next(iter(DataLoader(Samples(4, load, name="step"), num_workers=2)))


def test_a_module_that_a_worker_imports(late_module):
    late_module.write_text("LAST = [-1]\ndef load(i):\n    LAST[0] = i\n    return LAST[0]\n")
    with pytest.warns(UserWarning, match="change the global LAST"):
        next(iter(DataLoader(Samples(4, imports_late), num_workers=2)))


def test_state_that_is_only_read_gets_no_warning(late_module):
    late_module.write_text("import numpy\nMEAN = numpy.ones(2)\ndef load(i): return MEAN * i\n")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="threadloader")
        assert len(list(DataLoader(Samples(4, imports_late), num_workers=2))) == 4
