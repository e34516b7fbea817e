import itertools
import threading
import time
from contextlib import nullcontext
from functools import partial

import pytest

from tests.loaders import Samples, assert_matches_fork, draw, eventually
from threadloader.engine import pacing
from threadloader.engine.jobs import Job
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


def submit(pool, *calls):
    """Deals the calls to the workers in turn."""
    jobs = [Job(call, number % len(pool.workers)) for number, call in enumerate(calls)]
    for job in jobs:
        pool.submit(job)
    return jobs


def finish(pool, job):
    assert pool.wait(lambda: job.is_done, 20)
    return job


def test_workers_run_at_once(pool):
    barrier = threading.Barrier(3)
    jobs = submit(pool, *[lambda _: barrier.wait(20)] * 3)
    assert sorted(finish(pool, job).result for job in jobs) == [0, 1, 2]


def test_a_worker_is_released_on_its_own_thread(pool):
    pool.submit(job := Job(lambda _: threading.current_thread(), worker=1))
    finish(pool, job)
    pool.close()
    assert pool.workers[1].released_on is job.result


@pytest.fixture
def on_demand(pool, monkeypatch):
    """With a loop that never seems absent, and workers that never seem idle."""
    monkeypatch.setattr("threadloader.engine.pool._ABSENCE_SECONDS", 60)
    monkeypatch.setattr("threadloader.engine.pool._IDLE_SECONDS", 60)
    pool.set_on_demand(True)
    return pool


def test_on_demand_one_job_runs_at_a_time_and_the_oldest_first(on_demand, monkeypatch):
    monkeypatch.setattr("threadloader.engine.pool._BURST_SECONDS", 0)
    events = []

    def run(number, worker):
        events.append(number), time.sleep(0.002), events.append(number)

    jobs = submit(on_demand, *(partial(run, number) for number in range(6)))
    finish(on_demand, jobs[1])
    assert not eventually(lambda: len(events) > 4, 0.1)
    finish(on_demand, jobs[5])
    assert events == sorted([*range(6)] * 2)


def test_one_wait_on_demand_serves_for_all_quick_jobs(on_demand, monkeypatch):
    monkeypatch.setattr("threadloader.engine.pool._BURST_SECONDS", 60)
    order = []
    jobs = submit(on_demand, *(lambda _, at=at: order.append(at) for at in range(6)))
    finish(on_demand, jobs[0])
    assert order == [0, 3, 1, 4, 2, 5]


def test_on_demand_prefetches_each_time_that_the_loop_stays_away(pool):
    finish(pool, first := submit(pool, id)[0])
    pool.set_on_demand(True)
    for _ in range(3):
        finish(pool, first)
        jobs = submit(pool, *[id] * 5)
        assert eventually(lambda jobs=jobs: all(job.is_done for job in jobs))


def test_a_later_job_that_hangs_does_not_hold_back_a_finished_one(pool):
    released = threading.Event()
    pool.set_on_demand(True)
    first, second = submit(pool, id, lambda _: released.wait(60))
    assert finish(pool, first).is_done and not second.is_done
    released.set()


def test_running_on_demand_ends_when_a_worker_waits(pool):
    barrier = threading.Barrier(len(pool.workers))
    pool.set_on_demand(True)
    jobs = submit(pool, *[lambda _: barrier.wait(20)] * barrier.parties)
    assert not any(finish(pool, job).error for job in jobs) and not pool.on_demand


def test_the_pace_never_changes_the_batches(monkeypatch):
    paces = itertools.cycle([False, True, True])
    monkeypatch.setattr(pacing.Pacer, "observe", lambda *_: next(paces))
    assert_matches_fork(lambda: Samples(60, draw), num_workers=3, shuffle=True)
