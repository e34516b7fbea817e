import pytest
import torch

from tests.integrations.checks import assert_same_as_forked, no_processes
from tests.loaders import Samples
from threadloader import DataLoader, convert

geometric = pytest.importorskip("torch_geometric")


def graph(dataset, index):
    nodes = 3 + index % 4
    edges = torch.randint(nodes, (2, 5))
    return geometric.data.Data(torch.rand(nodes, 2), edges, y=torch.tensor([index]))


class Fields:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return ((type(batch).__name__, batch.to_dict()) for batch in self.loader)


@pytest.mark.parametrize("stored", [False, True])
def test_a_converted_loader_gives_the_batches_of_forked_workers(stored):
    def make():
        graphs = [graph(None, index) for index in range(10)] if stored else Samples(10, graph)
        options = {"follow_batch": ["x"], "num_workers": 2, "multiprocessing_context": "fork"}
        return geometric.loader.DataLoader(graphs, 4, shuffle=True, **options)

    for epoch in assert_same_as_forked(lambda: Fields(make()), lambda: Fields(convert(make()))):
        assert sorted(torch.cat([fields["y"] for _, fields in epoch]).tolist()) == list(range(10))


def test_a_subclass_of_both_takes_our_options():
    class GraphLoader(geometric.loader.DataLoader, DataLoader):
        pass

    def features(workers):
        options = {"num_workers": workers, "seed": 1, "device": "cpu"}
        return [batch.x.tolist() for batch in GraphLoader(Samples(10, graph), 4, True, **options)]

    with no_processes():
        assert features(2) == features(0)
