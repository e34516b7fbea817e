"""The pacer on a simulated clock."""

from collections import Counter
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from threadloader.engine.pacing import BatchTimes, Pacer
from threadloader.engine.scheduler import Usage


class Host:
    """Delivers batches to a pacer. By default its workers only fight over the GIL."""

    def __init__(self, window=8):
        self.usage = Usage(0, 0, 0)
        with mock.patch.object(Usage, "now", lambda: self.usage):
            self.pacer = Pacer(window)

    def run(self, free, alone, batches=3000, cores=1.2, sleeps=20_000, blocked=0.0, kernel=0.0):
        """`free` and `alone` are the seconds between batches, with all workers and on demand.
        `blocked` and `kernel` are shares of a lone worker's time. Returns the seconds by pace."""
        spent, pacer = Counter(), self.pacer
        with mock.patch.object(Usage, "now", lambda: self.usage):
            for _ in range(batches):
                seconds = alone if (on_demand := pacer.on_demand) else free
                spent[on_demand] += seconds
                used = (1 - blocked, 0) if on_demand else (cores, sleeps)
                self.usage = Usage(
                    *(old + seconds * new for old, new in zip(self.usage, (1, *used), strict=True))
                )
                busy = alone if on_demand else max(free * pacer.window / 2, alone)
                times = BatchTimes(busy, alone, alone * (1 - blocked), alone * kernel, seconds)
                pacer.observe(times, on_demand)
        return spent


def test_settles_on_demand_where_that_is_clearly_faster():
    spent = (host := Host()).run(free=0.018, alone=0.011)
    assert host.pacer.has_won and spent[True] > 0.9 * spent.total()


@pytest.mark.parametrize("alone", [0.0095, 0.02, 0.05])
def test_contention_is_accepted_where_it_is_still_as_fast(alone):
    spent = (host := Host()).run(free=0.01, alone=alone)
    assert not host.pacer.has_won and spent[True] < 0.06 * spent.total()
    assert bool(spent[True]) == (alone < 0.01)  # no trial where it cannot gain


@pytest.mark.parametrize(
    "evidence",
    [{"cores": 0.3}, {"cores": 6}, {"sleeps": 500}, {"blocked": 0.5}, {"kernel": 0.5}],
    ids=str,
)
def test_workers_that_wait_or_work_without_the_gil_are_never_held_back(evidence):
    assert list(Host().run(free=0.01, alone=0.001, **evidence)) == [False]


def test_follows_a_workload_that_changes():
    (host := Host()).run(free=0.01, alone=0.02, sleeps=0)
    assert host.run(free=0.02, alone=0.01, batches=100)[False] <= 0.02 * 16
    spent = host.run(free=0.002, alone=0.02, blocked=0.9, batches=100)
    assert spent[True] <= 0.02 * 8 and not host.pacer.on_demand


def test_a_trial_ends_at_once_when_the_pool_finds_its_worker_idle():
    (host := Host()).run(free=0.02, alone=0.01, batches=8)
    assert host.pacer.on_demand
    assert not host.pacer.observe(BatchTimes(1, 1, 0.01, 0, 1), on_demand=False)


@given(st.integers(2, 32), st.floats(0.002, 0.1), st.floats(0.002, 0.1))
def test_never_costs_much_more_than_the_better_pace(window, free, alone):
    total = Host(window).run(free, alone, batches=20_000).total()
    assert total < 20_000 * min(1.05 * free, 1.12 * alone + free / 10) + 2 * window * alone
