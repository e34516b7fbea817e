"""MONAI's ThreadDataLoader under install()."""

import pytest
import torch

from tests.integrations.checks import Installed, assert_same_as_forked

monai = pytest.importorskip("monai")


@pytest.mark.filterwarnings("error:threadloader")
@pytest.mark.parametrize("threads", [False, True])
def test_the_batches_are_those_of_its_own_workers(threads):
    def make():
        noise = monai.transforms.RandGaussianNoise(prob=1).set_random_state(0)
        dataset = monai.data.Dataset([torch.full((1, 2), float(i)) for i in range(8)], noise)
        options = {"batch_size": 3, "num_workers": 1, "use_thread_workers": threads}
        return monai.data.ThreadDataLoader(dataset, **options)

    assert_same_as_forked(make, lambda: Installed(make()), epochs=3)
