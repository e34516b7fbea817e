import gc
import weakref
from collections import OrderedDict, UserDict, UserList, UserString, defaultdict, deque
from collections.abc import MutableMapping, Sequence
from types import MappingProxyType

import pytest
import torch

from threadloader.batches.structure import map_leaves, moves_itself, pins_itself

from .records import Edge, Graph, Record, Tagged


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Row(Sequence):
    def __init__(self, items):
        self.inner = items

    def __getitem__(self, index):
        return self.inner[index]

    def __len__(self):
        return len(self.inner)


class Wrapper(MutableMapping):
    """Unlike UserDict, it shares its dict with a plain copy of it."""

    __init__, __getitem__, __len__ = Row.__init__, Row.__getitem__, Row.__len__
    __delitem__ = None

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __iter__(self):
        return iter(self.inner)


KINDS = [
    lambda leaf: [leaf],
    lambda leaf: (leaf,),
    lambda leaf: {0: leaf},
    lambda leaf: deque([leaf]),
    lambda leaf: OrderedDict({0: leaf}),
    lambda leaf: defaultdict(list, {0: leaf}),
    lambda leaf: UserDict({0: leaf}),
    lambda leaf: UserList([leaf]),
    lambda leaf: MappingProxyType({0: leaf}),
    lambda leaf: Edge(leaf, "b"),
    lambda leaf: Pair(leaf, "b"),
    lambda leaf: Frozen({0: leaf}),
    lambda leaf: Row([leaf]),
    lambda leaf: Wrapper({0: leaf}),
    lambda leaf: torch.return_types.max((leaf, leaf)),
]


@pytest.mark.parametrize("make", KINDS, ids=lambda make: type(make(None)).__name__)
def test_a_container_keeps_its_type_and_the_original_its_items(make):
    original = make(torch.tensor(1))
    (changed,) = map_leaves([original], torch.neg)
    assert (type(changed), len(changed)) == (type(original), len(original))
    assert (changed[0], original[0]) == (-1, 1)


def test_a_frozen_dataclass_is_rebuilt():
    original = Record(torch.tensor(1), "name")
    assert map_leaves(original, torch.neg) == Record(torch.tensor(-1), "name")
    assert original.values == 1


def test_a_container_keeps_its_attributes():
    for original in (Pair(torch.tensor(1), "b"), UserDict(a=torch.tensor(1))):
        original.note = "kept"
        assert map_leaves(original, torch.neg).note == "kept"


def test_plain_values_are_not_taken_apart():
    values = ["ab", b"ab", bytearray(b"ab"), UserString("ab"), range(3), 1, 2.5, torch.Size([1])]
    changed = map_leaves(values, pytest.fail)
    assert all(new is old for new, old in zip(changed, values, strict=True))


def test_leaves_are_given_whole():
    leaves = [torch.ones(2).as_subclass(Tagged), Graph(None), Edge(1, 2), Record]
    types = map_leaves(leaves, type, lambda node: isinstance(node, Edge))
    assert types == [Tagged, Graph, Edge, type]


def test_a_field_is_not_taken_for_a_method():
    assert moves_itself(Graph(None)) and pins_itself(Graph(None))
    assert not moves_itself(Edge("a", print)) and not pins_itself(Edge("a", "b"))


def test_a_walk_leaves_no_cycle_that_holds_the_batch():
    def walk():
        tensor = torch.ones(1)
        map_leaves([[tensor]], lambda leaf: tensor)
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert walk()() is None
    finally:
        gc.enable()
