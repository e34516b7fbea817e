import pytest
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.images.recipes import seeded
from threadloader import transforms

STEPS = [lambda n: n + 1, lambda n: n * 10, lambda n: -n]


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_apply_runs_all_steps_in_order_when_torchvision_does(p):
    ours, theirs = transforms.RandomApply(STEPS, p), v1.RandomApply(STEPS, p)
    for seed in range(40):
        assert seeded(ours, 2, seed) == seeded(theirs, 2, seed)


@pytest.mark.parametrize("p", [None, [5, 0, 2]])
def test_choice_picks_as_v2_does(p):
    ours, theirs = transforms.RandomChoice(STEPS, p), v2.RandomChoice(STEPS, p)
    for seed in range(40):
        assert seeded(ours, 2, seed) == seeded(theirs, 2, seed)
