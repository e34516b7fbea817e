"""fastai's loader under install()."""

import pytest

from tests.integrations.checks import Installed, assert_same_as_forked, indices, numbers, rows
from threadloader import install

load = pytest.importorskip("fastai.data.load")


@pytest.mark.parametrize("workers", [0, 2])
def test_the_batches_are_those_of_forked_workers(workers):
    def make():
        return load.DataLoader(numbers(), bs=5, shuffle=True, num_workers=workers)

    first, second = map(indices, assert_same_as_forked(make, lambda: Installed(make())))
    assert first != second and sorted(first) == sorted(second) == list(range(12))


def test_a_seed_decides_the_draws_of_each_epoch():
    def epochs():
        loader = load.DataLoader(numbers(), bs=5, num_workers=2)
        with install(seed=1, cache="1MB"):
            return rows(loader), rows(loader)

    first, second = epochs()
    assert first != second and (first, second) == epochs()
