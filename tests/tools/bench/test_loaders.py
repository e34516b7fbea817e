import itertools
import multiprocessing
from dataclasses import replace

import pytest
import torch

from threadloader.tools.bench.loaders import start_threadloader, start_torch


@pytest.mark.parametrize("library", ["torchvision", "threadloader"])
def test_both_loaders_give_the_same_full_batches_past_the_end_of_the_folder(workload, library):
    workload = replace(workload, library=library)
    with start_torch(workload) as batches:
        expected = list(itertools.islice(batches, 4))
    with start_threadloader(workload) as batches:
        found = list(itertools.islice(batches, 4))
    assert [len(images) for images, _ in found] == [3, 3, 3, 3]
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_no_worker_of_torch_outlives_its_turn(workload):
    before = set(multiprocessing.active_children())
    with start_torch(workload) as batches:
        next(batches)
        workers = set(multiprocessing.active_children()) - before
        assert len(workers) == 2
    assert not any(worker.is_alive() for worker in workers)
