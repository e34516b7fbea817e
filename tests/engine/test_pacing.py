from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from threadloader.engine.pacing import ON_DEMAND, Pacer
from threadloader.engine.scheduler import Usage


def simulate(pacer, seconds, cores=1.0, batches=3000, sleeps=0):
    """`seconds` is the time between batches at each pace. Returns the time spent at each."""
    spent = Counter()
    for _ in range(batches):
        interval = seconds[pacer.pace]
        spent[pacer.pace] += interval
        usage = Usage(interval, cores * interval, sleeps * interval * (pacer.pace != ON_DEMAND))
        pacer.observe(usage, worker_cpu=cores * interval, loop_cpu=0.0, waited=interval)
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


@pytest.mark.parametrize("batches", [10, 30, 375, 5000])
@pytest.mark.parametrize("workers", [2, 4, 16])
def test_contention_in_the_probe_costs_little_however_short_the_run(workers, batches):
    seconds = defaultdict(lambda: 0.017, {ON_DEMAND: 0.01})
    (pacer := Pacer(workers, 2 * workers)).probed(Usage(0.02, 0.026, sleeps=400))
    spent = simulate(pacer, seconds, batches=batches, sleeps=20_000)
    assert pacer.chosen == ON_DEMAND and spent.total() < 1.15 * batches * 0.01


def test_contention_that_begins_later_is_met_at_once():
    simulate(pacer := Pacer(4, 8), times(0.01, 0.01, 0.01, 0.01), batches=200)
    assert pacer.pace == 4
    spent = simulate(pacer, times(0.02, 0.02, 0.02, 0.01), batches=10, sleeps=20_000)
    assert spent[4] == 0.02 and pacer.pace == ON_DEMAND


@pytest.mark.parametrize(
    "seconds, best", [(times(0.01, 0.02, 0.04, 0.04), 4), (times(0.02, 0.02, 0.01, 0.018), 1)]
)
def test_contention_is_accepted_where_it_is_still_fastest(seconds, best):
    spent = simulate(pacer := Pacer(4, 8), seconds, batches=5000, sleeps=20_000)
    assert pacer.chosen == best and spent[best] > 0.85 * spent.total()


def test_a_slow_spell_at_one_worker_does_not_hide_that_more_are_faster():
    (pacer := Pacer(4, 8)).probed(Usage(0.02, 0.026, sleeps=400))
    simulate(pacer, times(0.01, 0.02, 0.048, 0.04), batches=100)
    assert pacer.chosen == 4


def test_lifting_ends_a_climb():
    (pacer := Pacer(4, 8)).probed(Usage(0.02, 0.026, sleeps=400))
    assert (pacer.pace, pacer.lift(), pacer.chosen) == (ON_DEMAND, 4, 4)


def test_many_workers_that_block_on_storage_are_not_taken_to_contend():
    (pacer := Pacer(32, 64)).probed(Usage(0.025, 0.002, sleeps=4))
    assert list(simulate(pacer, {32: 0.001}, cores=0.5, sleeps=20_000)) == [32]


def alarmed(workers):
    pacer = Pacer(workers, 2 * workers)
    assert pacer.observe(Usage(0.02, 0.026, sleeps=400), 0.026, 0.0, 0.02) == ON_DEMAND
    return pacer


def test_a_false_alarm_on_slow_storage_costs_one_batch():
    assert alarmed(32).observe(Usage(0.32, 0.01, sleeps=16), 0.01, 0.0, waited=0.32) == 32


@pytest.mark.parametrize("workers", [8, 16, 32])
def test_batches_that_were_ready_before_an_alarm_do_not_make_few_workers_look_fast(workers):
    pacer = alarmed(workers)
    for _ in range(pacer.window):
        seconds = 0.02 if pacer.pace == ON_DEMAND else 0.002
        pacer.observe(Usage(seconds, seconds, sleeps=0), seconds, 0.0, waited=0.0)
    simulate(pacer, {pace: 0.02 / max(pace, 1) for pace in range(workers + 1)}, batches=600)
    assert pacer.chosen == workers


def test_contention_that_is_clearly_worth_it_is_searched_only_once():
    seconds = {ON_DEMAND: 0.1, 1: 0.1, 2: 0.06}
    simulate(pacer := alarmed(2), seconds, cores=1.6, batches=20, sleeps=8000)
    assert list(simulate(pacer, seconds, cores=1.6, sleeps=8000)) == [2]


@given(st.integers(4, 32), st.tuples(*[st.floats(0.005, 0.1)] * 4))
def test_never_costs_much_more_than_all_workers(window, seconds):
    spent = simulate(Pacer(4, window), times(*seconds), batches=4000)
    assert spent.total() < 1.1 * 4000 * seconds[0]
