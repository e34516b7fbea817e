from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from threadloader.engine.pacing import ON_DEMAND, Pacer


def simulate(pacer, seconds, cores=1.0, batches=3000):
    """`seconds` is the time between batches at each pace. Returns the time spent at each."""
    spent = Counter()
    for _ in range(batches):
        interval = seconds[pacer.pace]
        spent[pacer.pace] += interval
        pacer.observe(interval, worker_cpu=cores * interval, loop_cpu=0.0)
    return spent


def times(four, two, one, on_demand):
    return {4: four, 2: two, 1: one, ON_DEMAND: on_demand}


@pytest.mark.parametrize(
    "seconds, best",
    [
        (times(0.018, 0.018, 0.014, 0.011), ON_DEMAND),
        (times(0.018, 0.019, 0.011, 0.020), 1),
        (times(0.018, 0.012, 0.020, 0.001), 2),
        (times(0.010, 0.0099, 0.0098, 0.0099), 4),
        (times(0.010, 0.019, 0.040, 0.050), 4),
    ],
)
def test_settles_on_the_clearly_fastest_pace(seconds, best):
    spent = simulate(pacer := Pacer(workers=4, window=8), seconds)
    assert pacer.chosen == best and spent[best] > 0.9 * spent.total()


@pytest.mark.parametrize("cores", [0.05, 0.5, 1.9, 14])
def test_waiting_on_storage_or_running_native_code_is_never_even_tried_slower(cores):
    assert list(simulate(Pacer(4, 8), times(0.01, 0.001, 0.001, 0.001), cores)) == [4]


def test_follows_a_workload_that_changes():
    simulate(pacer := Pacer(4, 4), times(0.02, 0.02, 0.015, 0.01))
    simulate(pacer, times(0.01, 0.02, 0.04, 0.05))
    assert pacer.chosen == 4


@given(st.integers(4, 32), st.tuples(*[st.floats(0.005, 0.1)] * 4))
def test_never_costs_much_more_than_all_workers(window, seconds):
    spent = simulate(Pacer(4, window), times(*seconds), batches=4000)
    assert spent.total() < 1.1 * 4000 * seconds[0]
