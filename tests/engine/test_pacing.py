from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from threadloader.engine.pacing import Pace, Pacer


def simulate(pacer, seconds, cores=1.0, batches=3000):
    """`seconds` is the time between batches at each pace. Returns the time spent at each."""
    spent = Counter()
    for _ in range(batches):
        interval = seconds[pacer.pace]
        spent[pacer.pace] += interval
        pacer.observe(interval, worker_cpu=cores * interval, loop_cpu=0.0)
    return spent


def times(everyone, one, on_demand):
    return dict(zip(Pace, (everyone, one, on_demand), strict=True))


@pytest.mark.parametrize(
    "seconds, best",
    [
        (times(0.018, 0.014, 0.011), Pace.ON_DEMAND),
        (times(0.018, 0.011, 0.020), Pace.ONE),
        (times(0.010, 0.0098, 0.0099), Pace.ALL),
        (times(0.010, 0.019, 0.030), Pace.ALL),
    ],
)
def test_settles_on_the_clearly_fastest_pace(seconds, best):
    spent = simulate(pacer := Pacer(window=8), seconds)
    assert pacer.chosen is best and spent[best] > 0.9 * spent.total()


@pytest.mark.parametrize("cores", [0.05, 0.5, 1.9, 14])
def test_waiting_on_storage_or_running_native_code_is_never_even_tried_slower(cores):
    assert list(simulate(Pacer(window=8), times(0.01, 0.001, 0.001), cores)) == [Pace.ALL]


def test_follows_a_workload_that_changes():
    simulate(pacer := Pacer(window=4), times(0.02, 0.015, 0.01))
    simulate(pacer, times(0.01, 0.02, 0.03))
    assert pacer.chosen is Pace.ALL


@given(st.integers(2, 64), *[st.floats(0.005, 0.1)] * 3)
def test_never_costs_much_more_than_all_workers(window, everyone, one, on_demand):
    spent = simulate(Pacer(window), times(everyone, one, on_demand), batches=8000)
    assert spent.total() < 1.1 * 8000 * everyone
