"""The kinds of object that people's batches are made of."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors

Edge = namedtuple("Edge", "source to")


@dataclass(frozen=True, slots=True)
class Record:
    values: torch.Tensor
    name: str = "record"


class Tagged(torch.Tensor):
    pass


class Graph:
    """Moves and pins itself in place, as torch_geometric's do."""

    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device, non_blocking=False):
        self.nodes = self.nodes.to(device, non_blocking=non_blocking)
        return self

    def pin_memory(self):
        self.nodes = self.nodes.pin_memory()
        return self


class Encoding(UserDict):
    """Its `to` takes only a device, returns nothing, and leaves one item behind."""

    def to(self, device):
        self["ids"] = self["ids"].to(device)


def menagerie(values):
    """A batch of every kind, each of which holds `values`, a float tensor of shape (N, 4)."""
    tagged = values.clone().as_subclass(Tagged)
    tagged.tag = "kept"
    return {
        "edge": Edge(values, "a field named like the method"),
        "record": Record(values),
        "frozen": MappingProxyType({"nested": [(values, None)]}),
        "tagged": tagged,
        "boxes": tv_tensors.BoundingBoxes(values, format="XYXY", canvas_size=(5, 7)),
        "packed": pack_sequence(list(values[:, None])),
        "graph": Graph(values),
        "encoding": Encoding(ids=values, lengths=torch.tensor([4])),
    }


def check_menagerie(batch, values):
    """Checks types, attributes and values, and returns each place where `values` went."""
    assert [*map(type, batch.values())] == [*map(type, menagerie(values).values())]
    assert batch["tagged"].tag == "kept"
    assert batch["boxes"].canvas_size == (5, 7)
    assert batch["packed"].batch_sizes.is_cpu
    assert batch["encoding"]["lengths"].is_cpu
    places = [
        batch["edge"].source,
        batch["record"].values,
        batch["frozen"]["nested"][0][0],
        batch["tagged"],
        batch["boxes"],
        batch["packed"].data,
        batch["graph"].nodes,
        batch["encoding"]["ids"],
    ]
    assert [place.tolist() for place in places] == [values.tolist()] * len(places)
    return places
