import itertools
import os

import pytest
import torch
from torch.utils.data import IterableDataset, Subset, default_collate
from torchvision import transforms as v1
from torchvision.datasets import MNIST, ImageFolder

from tests.fetch.test_arrays import in_memory
from tests.loaders import Samples, assert_same
from tests.pictures import make_folder, train_recipe
from threadloader import DataLoader


def failing(count, bad, kind=Samples):
    return kind(count, lambda _, index: 1 // (index not in bad) * index)


def skipping(dataset, batch_size=4, **options):
    return DataLoader(dataset, batch_size, on_error="skip", **options)


def lists(loader):
    return [batch.tolist() for batch in loader]


class InBulk(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_failures_that_come_and_go_in_getitems_are_skipped_too():
    calls = itertools.count()
    loader = skipping(InBulk(12, lambda _, index: index // (next(calls) % 3 > 0)))
    kept = [index for batch in lists(loader) for index in batch]
    assert sorted(kept + [each.sample for each in loader.stats().skipped]) == list(range(12))


@pytest.mark.parametrize("kind", [Samples, InBulk])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_failing_sample_is_left_out_logged_once_and_listed(kind, workers, caplog):
    loader = skipping(failing(10, {1, 6, 7}, kind), num_workers=workers)
    assert lists(loader) == lists(loader) == [[0, 2, 3], [4, 5], [8, 9]]
    assert [each.sample for each in loader.stats().skipped] == [1, 6, 7]
    assert len(caplog.messages) == 3 and "index 6: ZeroDivisionError" in caplog.messages[1]


@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples)])
@pytest.mark.parametrize("options", [{}, {"memory_format": torch.channels_last}, {"native": False}])
def test_bad_files_leave_the_other_images_as_they_were(tmp_path, collate_fn, options):
    dataset = ImageFolder(make_folder(tmp_path), train_recipe(v1))
    loader = skipping(dataset, 24, seed=0, num_workers=2, collate_fn=collate_fn, **options)
    state, ((images, labels),) = loader.state_dict(), list(loader)
    os.truncate(dataset.samples[3][0], 200)
    os.remove(dataset.samples[20][0])
    loader.load_state_dict(state)
    good = [index for index in range(24) if index not in (3, 20)]
    assert_same(list(loader), [[images[good], labels[good]]])
    assert [each[:2] for each in loader.stats().skipped] == [
        (i, dataset.samples[i][0]) for i in (3, 20)
    ]


def test_a_failing_target_or_index_on_the_arrays_route():
    dataset = in_memory(MNIST, v1.ToTensor(), lambda label: 6 // label)
    batches = skipping(Subset(dataset, [0, 1, 2, 3, 99, 6]), num_workers=1)
    assert [labels.tolist() for _, labels in batches] == [[6, 3, 2], [1]]


def test_an_empty_batch_is_dropped_unless_ranks_must_stay_in_step(monkeypatch):
    loader = skipping(failing(6, {2, 3}), 2, num_workers=2)
    assert lists(loader) == [[0, 1], [4, 5]]
    assert list(skipping(failing(3, {1}), None)) == [0, 2]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="out of step"):
        list(loader)


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_a_long_run_of_failures_raises(batch_size):
    with pytest.raises(RuntimeError, match="in a row") as caught:
        list(skipping(failing(400, range(50, 300)), batch_size, num_workers=2))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    mostly_bad = failing(400, {index for index in range(400) if index % 90})
    assert sum(lists(skipping(mostly_bad, batch_size)), []) == [0, 90, 180, 270, 360]


def test_a_short_epoch_of_nothing_but_failures_raises():
    with pytest.raises(RuntimeError, match="every sample of the epoch"):
        list(skipping(failing(5, range(5))))


def test_what_is_not_a_samples_fault_is_not_skipped():
    def out_of_memory(dataset, index):
        raise MemoryError

    with pytest.raises(MemoryError):
        list(skipping(Samples(4, out_of_memory)))
    with pytest.raises(ZeroDivisionError):
        list(skipping(Samples(4), collate_fn=lambda _: 1 / 0))


def test_a_stream_goes_on_only_if_its_iterator_can():
    class Stream(IterableDataset):
        def __init__(self, wrap):
            self.wrap = wrap

        def __iter__(self):
            return self.wrap(map(failing(5, {1}).__getitem__, range(5)))

    assert lists(skipping(Stream(iter), 3, num_workers=1)) == [[0, 2], [3, 4]]
    with pytest.raises(ZeroDivisionError) as caught:
        list(skipping(Stream(lambda samples: (each for each in samples))))
    assert "generator" in caught.value.__notes__[0]
