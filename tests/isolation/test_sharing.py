import collections
import gc
import weakref

import pytest

from tests.isolation import settings_module
from tests.loaders import Samples
from threadloader import DataLoader, shared
from threadloader.isolation import libraries


def test_workers_and_the_loop_see_each_others_changes():
    @shared
    class Totals:
        seen = []

    counts, flags = shared(collections.Counter()), shared({"offset": 0})

    def load(dataset, index):
        dataset.counts[index] += 1
        Totals.seen.append(index)
        return index + flags["offset"]

    loader = DataLoader(
        Samples(2, load, counts=counts), None, num_workers=2, persistent_workers=True
    )
    assert list(loader) == [0, 1]
    flags["offset"] = 10
    assert list(loader) == [10, 11]
    assert counts == {0: 2, 1: 2} and sorted(Totals.seen) == [0, 0, 1, 1]


@pytest.mark.parametrize("name", [settings_module, "tests.isolation.settings_module"])
def test_a_modules_variables(name, monkeypatch):
    monkeypatch.setattr(libraries, "declared", set())
    monkeypatch.setattr(settings_module, "counter", settings_module.Counter())
    assert shared(name) is name
    list(DataLoader(Samples(4, lambda *_: settings_module.step()), num_workers=1))
    assert settings_module.counter.count == 4


def test_bad_arguments():
    with pytest.raises(TypeError, match="can change, got 0"):
        shared(0)
    with pytest.raises(ValueError, match="opencv-python"):
        shared("opencv-python")


def test_it_keeps_nothing_alive_for_good():
    reference = weakref.ref(shared(Samples(1)))
    list(DataLoader(Samples(1), num_workers=1))
    gc.collect()
    assert reference() is None
