import threading
import time
from contextlib import nullcontext

import pytest

from tests.loaders import Samples, assert_matches_fork, draw, eventually
from threadloader.engine import pacing
from threadloader.engine.jobs import Job, Part
from threadloader.engine.pacing import ON_DEMAND
from threadloader.engine.pool import Pool


class Worker:
    def stop(self):
        pass

    on_this_thread = nullcontext

    def release(self):
        self.released_on = threading.current_thread()


@pytest.fixture
def pool():
    pool = Pool([Worker() for _ in range(3)])
    yield pool
    pool.close()


def finish(pool, job):
    assert pool.wait(lambda: not job.unfinished, 20)
    return job


def test_all_workers_share_one_job(pool):
    barrier = threading.Barrier(3)
    pool.submit(job := Job([Part(lambda _: barrier.wait(20))] * 3))
    assert sorted(finish(pool, job).results) == [0, 1, 2]


def test_the_earliest_parts_error_wins(pool):
    pool.submit(job := Job([Part(lambda _: time.sleep(0.02) or 1 / 0), Part(lambda _: [][0])]))
    assert isinstance(finish(pool, job).error, ZeroDivisionError)


def test_a_worker_is_released_on_its_own_thread(pool):
    pool.submit(job := Job([Part(lambda _: threading.current_thread(), worker=1)]))
    finish(pool, job)
    pool.close()
    assert [pool.workers[1].released_on] == job.results


@pytest.mark.parametrize("pace", [1, ON_DEMAND])
def test_a_slower_pace_runs_one_part_at_a_time_and_the_oldest_first(pool, pace, monkeypatch):
    monkeypatch.setattr("threadloader.engine.pool._BURST_SECONDS", 0)
    monkeypatch.setattr("threadloader.engine.pool._ABSENCE_SECONDS", 60)
    events = []

    def job_for(number):
        def run(worker):
            events.append(number), time.sleep(0.002), events.append(number)

        return Job([Part(run, number % 3)])

    pool.set_pace(pace)
    jobs = [job_for(number) for number in range(6)]
    for job in jobs:
        pool.submit(job)
    finish(pool, jobs[1])
    if pace == ON_DEMAND:
        assert not eventually(lambda: len(events) > 4, 0.1)
    finish(pool, jobs[5])
    assert events == sorted([*range(6)] * 2)


def test_one_wait_on_demand_serves_for_all_quick_jobs(pool, monkeypatch):
    monkeypatch.setattr("threadloader.engine.pool._BURST_SECONDS", 60)
    monkeypatch.setattr("threadloader.engine.pool._ABSENCE_SECONDS", 60)
    order = []
    pool.set_pace(ON_DEMAND)
    jobs = [Job([Part(lambda _, n=n: order.append(n), n % 3)]) for n in range(6)]
    for job in jobs:
        pool.submit(job)
    finish(pool, jobs[0])
    assert order == [0, 3, 1, 4, 2, 5]


def test_on_demand_prefetches_each_time_that_the_loop_stays_away(pool):
    pool.submit(first := Job([Part(lambda _: 1, 0)]))
    finish(pool, first)
    pool.set_pace(ON_DEMAND)
    for _ in range(3):
        finish(pool, first)
        jobs = [Job([Part(lambda _: 1, number % 3)]) for number in range(5)]
        for job in jobs:
            pool.submit(job)
        assert eventually(lambda jobs=jobs: not any(job.unfinished for job in jobs))


def test_a_later_job_that_hangs_does_not_hold_back_a_finished_one(pool):
    released = threading.Event()
    pool.set_pace(ON_DEMAND)
    pool.submit(first := Job([Part(lambda _: 1, 0)]))
    pool.submit(Job([Part(lambda _: released.wait(60), 1)]))
    assert pool.wait(lambda: not first.unfinished, 20)
    released.set()


def test_a_pace_of_two_runs_two_at_once(pool):
    barrier, running, most = threading.Barrier(2), [], []

    def run(worker):
        running.append(worker), barrier.wait(20), most.append(len(running))
        time.sleep(0.002), barrier.wait(20), running.remove(worker)

    pool.set_pace(2)
    pool.submit(job := Job([Part(run)] * 6))
    assert finish(pool, job).error is None and max(most) == 2


@pytest.mark.parametrize("pace", [1, ON_DEMAND])
def test_the_pace_gives_way_to_parts_that_wait_for_one_another(pool, pace):
    barrier = threading.Barrier(len(pool.workers))
    pool.set_pace(pace)
    pool.submit(job := Job([Part(lambda _: barrier.wait(20))] * barrier.parties))
    assert finish(pool, job).error is None


def test_the_pace_never_changes_the_batches(monkeypatch):
    paces = iter([3, 2, 1, ON_DEMAND] * 99)
    monkeypatch.setattr(pacing.Pacer, "observe", lambda *_: next(paces))
    assert_matches_fork(lambda: Samples(60, draw), num_workers=3, shuffle=True)
