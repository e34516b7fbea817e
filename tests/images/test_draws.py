"""The kernel's draws against torch's, and the programs that it draws against torchvision."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.images import recipes
from tests.images.rendering import needs_kernel
from tests.pictures import RESIZE_SLACK, picture
from threadloader.images import draws as kernel_draws
from threadloader.images import hooks, pending
from threadloader.images.draws import KernelDraws, draw_program
from threadloader.images.planning import Fidelity, make_plan
from threadloader.images.program import decode
from threadloader.isolation.streams import Streams
from threadloader.transforms.draws import Draws, exp

pytestmark = needs_kernel

libraries = st.sampled_from([v1, v2])
seeds = st.integers(0, 2**63 - 1)
sides = st.integers(1, 120) | st.integers(1, 9000)


def spans(low, high):
    return st.tuples(*[st.floats(low, high)] * 2).map(sorted)


def plan_of(step):
    """Without the trials, which would hide a wrong draw."""
    plan = make_plan([step], "RGB", None, Fidelity.TOLERANT)
    assert plan.draws_in_kernel and not plan.obstacle
    return plan


def state_after(seed):
    return torch.manual_seed(seed).get_state().numpy()


def is_torchs(state):
    return np.array_equal(state, torch.get_rng_state().numpy())


calls = st.one_of(
    st.tuples(st.just("uniform"), spans(-1e4, 1e4) | spans(0, 1)),
    st.tuples(st.just("up_to"), st.tuples(st.integers(0, 9) | st.integers(0, 2**27 - 1))),
    st.tuples(st.just("normal"), st.tuples(st.integers(1, 20))),  # torch's own, in between
)


@settings(max_examples=100)
@given(seeds, st.lists(calls, min_size=1, max_size=8), st.booleans())
def test_numbers_and_the_state_after_them_are_torchs(seed, script, on_a_worker):
    def outcome(draws):
        return [np.ravel(getattr(draws, name)(*how)).tolist() for name, how in script * 90]

    torch.manual_seed(seed)
    expected = outcome(Draws()), torch.get_rng_state().tolist()
    streams = Streams(0) if on_a_worker else None
    draws = KernelDraws(streams)
    draws.seed(seed)
    numbers = outcome(draws)
    draws.finish()
    state = streams.torch.get_state() if streams else torch.get_rng_state()
    assert (numbers, state.tolist()) == expected


RATIOS = spans(0.05, 12).filter(lambda span: span[0] < 2 and span[1] > 0.5)  # others get no plan


@settings(max_examples=300)
@given(libraries, seeds, sides, sides, spans(0.001, 1.5), RATIOS)
def test_boxes_of_random_resized_crop(library, seed, width, height, scale, ratio):
    crop, image = library.RandomResizedCrop(7, scale, ratio), torch.empty(0, height, width)
    code, state = plan_of(crop).stages[0].code, state_after(seed)
    for _ in range(30):
        if library is v1:
            top, left, down, across = crop.get_params(image, scale, ratio)
        else:
            top, left, down, across = crop.make_params([image[None]]).values()
        if not (across and down):
            with pytest.raises(ValueError, match="zero"):
                draw_program(code, (width, height), state)
        else:
            box = decode(draw_program(code, (width, height), state)[0])[1][:4]
            assert box == [left, top, across, down]
    assert is_torchs(state)


def test_torch_decides_a_box_that_hangs_on_the_last_bit_of_exp(monkeypatch):
    asked, crop, size = [], v1.RandomResizedCrop(7, (0.2, 0.7)), (90_000, 80_000)
    monkeypatch.setattr(kernel_draws, "exp", lambda power: asked.append(power) or exp(power))
    code, state, image = plan_of(crop).stages[0].code, state_after(0), torch.empty(0, *size[::-1])
    for _ in range(20_000):
        top, left, down, across = crop.get_params(image, crop.scale, crop.ratio)
        assert decode(draw_program(code, size, state)[0])[1][:4] == [left, top, across, down]
    assert any(exp(power) != np.float32(math.exp(power)) for power in asked) or len(asked) > 100


menus = st.one_of(
    recipes.step("ColorJitter", brightness=spans(0, 2), contrast=spans(0, 2), hue=spans(-0.5, 0.5)),
    recipes.step("ColorJitter", saturation=st.floats(0.1, 2)),
    recipes.step("RandomGrayscale", p=st.floats(0, 1)),
    recipes.step("RandomSolarize", threshold=recipes.level, p=st.floats(0, 1)),
    recipes.step("RandAugment", num_ops=st.integers(1, 3), magnitude=st.integers(0, 30)),
    recipes.step("TrivialAugmentWide", num_magnitude_bins=st.integers(2, 9)),
    recipes.step("AutoAugment"),
)


@pytest.mark.skipif(RESIZE_SLACK > 0, reason="Pillow-SIMD rounds these otherwise")
@settings(max_examples=150)
@given(
    libraries,
    st.lists(recipes.moves | menus, min_size=1, max_size=3),
    seeds,
    st.tuples(*[st.integers(2, 90)] * 2),
)
def test_drawn_programs_give_torchvisions_pixels(library, steps, seed, size):
    transform, image = recipes.build(library, steps), picture(*size)
    plan = make_plan([transform], "RGB", size, Fidelity.VALUES)
    assert not plan.obstacle

    def outcome(function):
        torch.manual_seed(seed)
        try:
            return [function(image).tobytes() for _ in range(6)], torch.get_rng_state().tolist()
        except ValueError:  # a side has shrunk to nothing
            return None

    assert outcome(lambda image: plan.apply(image, pending.at_hand(image))) == outcome(transform)


def test_a_generator_that_the_dataset_holds_is_kept_up_to_date():
    streams = Streams(5)
    held, draws = streams.torch, KernelDraws(streams)
    draws.uniform(0, 1)
    draws.finish()
    assert torch.rand(1, generator=held) == torch.rand(2, generator=torch.manual_seed(5))[1]


def test_threads_that_share_the_default_generator_lose_no_draw():
    crop, image = v1.Compose([v1.RandomCrop(1), v1.PILToTensor()]), picture(9, 9)

    def work(_):
        with hooks.deferred_images():
            for _ in range(200):
                crop(image)
                torch.rand(1)

    work(None)  # with the trials
    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert torch.rand(1) == torch.rand(4 * 200 * 3 + 1, generator=torch.manual_seed(0))[-1]


def test_without_a_way_to_draw_as_torch_does_random_steps_run_as_written(monkeypatch):
    monkeypatch.setattr("threadloader.images.planning.flavour", lambda: None)
    plan = make_plan([v1.RandomCrop(3)], "RGB", None, Fidelity.VALUES)
    assert plan.count == 0 and "torch draws otherwise" in plan.obstacle
