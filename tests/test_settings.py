import copy
import dataclasses
import inspect

import pytest
import torch

from tests.loaders import Samples, assert_same, draw
from threadloader import DataLoader, convert
from threadloader.settings import OPTION_NAMES, Options, Settings


def shuffled(kind, **options):
    return kind(Samples(12, draw), 4, shuffle=True, **options)


def test_the_constructors_own_keywords_are_the_options():
    theirs = inspect.signature(torch.utils.data.DataLoader).parameters
    ours = inspect.signature(DataLoader).parameters
    assert {name: p.default for name, p in ours.items() if name not in theirs} == vars(Options())


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Settings.of(shuffled(DataLoader)).seed = 1


@pytest.mark.parametrize("name", OPTION_NAMES)
@pytest.mark.parametrize("when", ["before", "after", "class", "property"])
@pytest.mark.parametrize("base", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "torch's"])
def test_a_subclass_keeps_an_attribute_named_like_an_option(name, when, base):
    class Sub(base):
        def __init__(self, *args, **kwargs):
            if when == "before":
                setattr(self, name, "mine")
            super().__init__(*args, **kwargs)
            if when == "after":
                setattr(self, name, "mine")

    if when in ("class", "property"):
        setattr(Sub, name, "mine" if when == "class" else property(lambda self: "mine"))
    loader = convert(Sub(range(4), 2, num_workers=1))
    assert getattr(loader, name) == "mine"
    assert getattr(Settings.of(loader), name) == getattr(Options(), name)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_a_subclass_gets_the_option_that_it_passes_on_beside_its_own_attribute():
    class Sub(DataLoader):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, seed=3, **kwargs)
            assert self.seed == 3
            self.seed = 7

    assert_same(list(shuffled(Sub)), list(shuffled(DataLoader, seed=3)))


def test_assignment_changes_an_option_of_our_own_class_and_not_of_its_copy():
    loader = shuffled(DataLoader, seed=1)
    twin = copy.copy(loader)
    loader.seed = 3
    assert (loader.seed, twin.seed) == (3, 1)
    assert_same(list(loader), list(shuffled(DataLoader, seed=3)))
    assert_same(list(twin), list(shuffled(DataLoader, seed=1)))


def test_a_bad_assignment_is_named_when_the_epoch_starts():
    loader = shuffled(DataLoader)
    loader.on_error = "ignore"
    with pytest.raises(ValueError, match="on_error"):
        iter(loader)
