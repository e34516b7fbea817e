"""LitData's StreamingDataLoader under install()."""

from itertools import islice

import pytest
import torch

from tests.integrations.checks import Installed, assert_same_as_forked, no_processes
from tests.loaders import needs_posix
from threadloader import install

litdata = pytest.importorskip("litdata")
pytestmark = needs_posix


@pytest.fixture(scope="module")
def chunks(tmp_path_factory):
    folders = [str(tmp_path_factory.mktemp("chunks")) for _ in range(2)]
    for number, folder in enumerate(folders):
        cache = litdata.streaming.Cache(folder, chunk_size=4)
        for index in range(24):
            cache[index] = torch.full((20_000,), 24 * number + index)  # large enough to coalesce
        cache.done(), cache.merge()
    return folders


def make(folders, **options):
    streams = [litdata.StreamingDataset(each, shuffle=True) for each in folders]
    dataset = litdata.CombinedStreamingDataset(streams, seed=1) if streams[1:] else streams[0]
    options |= {"batch_size": 3, "num_workers": 2, "multiprocessing_context": "fork"}
    return litdata.StreamingDataLoader(dataset, **options)


def ids(batches):
    return [number for batch in batches for number in batch[:, 0].tolist()]


@pytest.mark.parametrize("count, persistent", [(1, False), (1, True), (2, False)])
def test_it_reshuffles_as_on_its_processes(chunks, count, persistent):
    def build():
        return make(chunks[:count], persistent_workers=persistent)

    first, second = map(ids, assert_same_as_forked(build, lambda: Installed(build())))
    assert first != second and sorted(first) == sorted(second) == list(range(24 * count))


@pytest.mark.parametrize("count, delivered", [(1, 3), (1, 4), (2, 3)])
def test_it_resumes_as_on_its_processes(chunks, count, delivered):
    def run():
        loader, resumed = make(chunks[:count]), make(chunks[:count])
        ids(loader)
        seen = ids(islice(loader, delivered))
        resumed.load_state_dict(state := loader.state_dict())
        return seen + ids(resumed), ids(resumed), state

    with install(), no_processes():
        ours = run()
    assert ours == run()
    assert count > 1 or sorted(ours[0]) == list(range(24))


def test_skipping_is_refused(chunks):
    with install(on_error="skip"), pytest.raises(ValueError, match="LitData"):
        list(make(chunks[:1]))
