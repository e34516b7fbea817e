import random
from itertools import islice

import pytest
import torch

from tests.integrations.checks import assert_same_as_forked, no_processes, through_a_file
from tests.loaders import assert_same, forked_loader
from tests.pictures import encode, picture
from threadloader import DataLoader, convert

webdataset = pytest.importorskip("webdataset")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    paths = [str(tmp_path_factory.mktemp("shard") / "part.tar") for _ in range(3)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            for index in range(6 * number, 6 * number + 6):
                writer.write(
                    {"__key__": str(index), "jpg": encode(picture(8, 8, index)), "cls": index}
                )
    return paths


def jitter(image):
    return image + torch.rand(()) + random.random()


def pipeline(shards):
    samples = webdataset.WebDataset(shards, shardshuffle=3, detshuffle=True, seed=1)
    samples = samples.compose(webdataset.detshuffle(4, seed=2))
    return samples.decode("torchrgb").to_tuple("jpg", "cls").map_tuple(jitter, int)


def labels(batches):
    return [int(label) for _, batch in batches for label in batch]


@pytest.mark.parametrize("persistent", [False, True])
def test_tar_shards_are_split_as_among_forked_workers(shards, persistent):
    def make(kind):
        return lambda: kind(pipeline(shards), 4, num_workers=2, persistent_workers=persistent)

    for epoch in assert_same_as_forked(make(forked_loader), make(DataLoader)):
        assert sorted(labels(epoch)) == list(range(18))


def test_a_webloader_converts_with_its_later_stages(shards):
    def make():
        options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
        return webdataset.WebLoader(pipeline(shards).batched(4), **options).unbatched().batched(5)

    for epoch in assert_same_as_forked(make, lambda: convert(make())):
        assert sorted(labels(epoch)) == list(range(18))


def test_tar_shards_resume_by_replay(shards):
    loader, resumed = (DataLoader(pipeline(shards), 4, num_workers=2) for _ in range(2))
    with no_processes():
        seen = labels(islice(loader, 2))
        resumed.load_state_dict(loader.state_dict())
        assert sorted(seen + labels(resumed)) == list(range(18))


@pytest.mark.parametrize(
    "make",
    [
        lambda shards: webdataset.WebDataset(shards, shardshuffle=3),
        lambda shards: webdataset.WebDataset(shards, shardshuffle=False).shuffle(4),
        lambda shards: webdataset.WebDataset(shards, shardshuffle=False, resampled=True),
    ],
)
def test_a_shuffle_that_the_seed_does_not_reach_warns_at_iter(shards, make):
    with pytest.warns(UserWarning, match="seed= and detshuffle=True"):
        iter(DataLoader(make(shards), None, seed=0))


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_remedy_in_that_warning_works(shards):
    def make():
        samples = webdataset.WebDataset(shards, shardshuffle=3, detshuffle=True, seed=1)
        samples = samples.shuffle(4, seed=2).decode("torchrgb").to_tuple("jpg", "cls")
        return DataLoader(samples, 4, num_workers=2, seed=0)

    loader, resumed = make(), make()
    labels(loader)
    seen = labels(islice(batches := iter(loader), 2))
    resumed.load_state_dict(loader.state_dict())
    rest = labels(resumed)
    assert rest == labels(batches) and sorted(seen + rest) == list(range(18))


def test_persistent_workers_resume_their_own_count_of_epochs(shards):
    def make():
        return DataLoader(pipeline(shards), 2, num_workers=2, seed=0, persistent_workers=True)

    loader, resumed = make(), make()
    earlier = [labels(loader), labels(loader)]
    seen = labels(islice(batches := iter(loader), 3))
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    rest = list(resumed)
    assert_same(rest, list(batches))
    assert sorted(seen + labels(rest)) == list(range(18)) and seen + labels(rest) not in earlier
    assert_same(list(resumed), list(loader))


def test_a_shuffle_from_the_clock_is_not_replayed(shards):
    def make():
        samples = webdataset.WebDataset(shards, shardshuffle=False).shuffle(4)
        return DataLoader(samples.decode().to_tuple("jpg", "cls"), 4)

    next(iter(loader := make()))
    with pytest.raises(ValueError, match="random source of its own"):
        make().load_state_dict(loader.state_dict())
