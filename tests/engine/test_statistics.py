import hashlib
import os
import re
import sys
import time
from collections import Counter

import pytest
import torch
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.loaders import Samples, needs_posix
from tests.pictures import eval_recipe, make_folder
from threadloader import DataLoader
from threadloader.engine.jobs import Times
from threadloader.engine.statistics import Counters


@pytest.mark.parametrize(
    "waited, cpu, stages, on_demand, bound_by, word",
    [
        (0.1, 39, {}, False, None, "keeps up"),
        (9, 1, {"load": 40}, False, "storage", "storage"),
        (9, 10, {"load": 40}, False, "gil", "GIL"),
        (9, 39, {"load": 40}, False, "decoding", "decoding"),
        (9, 20, {"load": 40}, False, "decoding", "decoding"),
        (9, 39, {"load": 40}, True, "gil", "only one runs"),
        (9, 10, {"read": 30, "decode": 10}, False, "storage", "storage"),
        (9, 10, {"read": 1, "decode": 39}, False, "decoding", "decoding"),
        (9, 10, {"transfer": 6}, False, "transfer", "transfer"),
    ],
)
def test_verdicts(waited, cpu, stages, on_demand, bound_by, word):
    stats = Counters(5, 0, 50, 10.0, waited, Times(40.0, cpu), stages=Counter(stages)).summarise(
        4, on_demand, cpus=8
    )
    assert stats.bound_by == bound_by and word in str(stats).splitlines()[-1]
    assert stats.samples_per_second == 5 and stats.worker_use == 1


def test_workers_that_wait_for_the_only_core_are_not_bound_by_the_gil():
    counters = Counters(5, 0, 50, 10.0, 9, Times(40.0, 10), stages=Counter(load=40))
    assert counters.summarise(4, False, cpus=1).bound_by == "decoding"


@pytest.mark.parametrize(
    "cpu, queued, stages, on_demand, words",
    [
        (4, 35, {"load": 40}, False, "wait for a core"),
        (10, 29, {"load": 40}, False, "wait for a core"),
        (10, 29, {"load": 40}, True, "wait for a core"),
        (3, 12, {"load": 40}, False, "wait for a core"),  # and for the one that holds the GIL
        (4, 35, {"read": 25, "decode": 15}, False, "wait for a core"),
        (1, 3, {"load": 40}, False, "storage"),
        (3, 9, {"read": 30, "decode": 10}, False, "storage"),
        (10, 1, {"load": 40}, False, "GIL"),
    ],
)
def test_verdicts_on_a_shared_node(cpu, queued, stages, on_demand, words):
    times = Times(40.0, cpu, sampled=10, queued=queued / 4)
    stats = Counters(5, 0, 50, 10.0, 9, times, stages=Counter(stages)).summarise(
        4, on_demand, cpus=8
    )
    assert words in stats.verdict and (stats.bound_by == "decoding") == ("core" in words)


@needs_posix
@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's figures")
def test_workers_that_share_one_core_are_said_to_wait_for_it():
    core, data = min(os.sched_getaffinity(0)), bytes(8 << 20)
    dataset = Samples(24, lambda *_: len(hashlib.sha3_256(data).digest()))
    loader = DataLoader(
        dataset, num_workers=4, worker_init_fn=lambda _: os.sched_setaffinity(0, {core})
    )
    list(loader)
    assert loader.stats().bound_by == "decoding" and "wait for a core" in loader.stats().verdict


def test_tiny_batches_are_not_told_to_add_workers():
    counters = Counters(5, 5, 50, 10.0, 9, Times(2, 2), stages=Counter(gather=2))
    assert "larger batches" in counters.summarise(4, False, cpus=8).verdict


def test_counts_what_was_delivered(tmp_path):
    loader = DataLoader(ImageFolder(make_folder(tmp_path), eval_recipe(v1)), 10, num_workers=2)
    assert "No batch" in str(loader.stats())
    list(loader), next(iter(loader))
    stats = loader.stats()
    assert (stats.batches, stats.samples, stats.workers) == (4, 34, 2)
    assert 0 < stats.waited_seconds <= stats.seconds and 0 < stats.worker_use <= 1
    assert all(stats.stage_seconds[name] > 0 for name in ("read", "decode", "transform"))


def test_slow_storage_is_called_that():
    loader = DataLoader(Samples(16, lambda _, index: time.sleep(0.03) or index), num_workers=2)
    list(loader)
    assert loader.stats().bound_by == "storage"


def test_workers_stages_show_when_all_threads_are_profiled():
    try:
        config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    except TypeError:
        pytest.skip("needs a newer torch")
    with torch.profiler.profile(experimental_config=config) as profile:
        list(DataLoader(Samples(4), num_workers=1))
    assert {"threadloader.load", "threadloader.collate"} <= {e.name for e in profile.events()}


@pytest.mark.parametrize("workers", [0, 1])
def test_stages_show_in_the_profiler(workers):
    with torch.profiler.profile() as profile:
        list(DataLoader(Samples(4), num_workers=workers))
    stages = ["wait", "transfer"] if workers else ["load", "collate"]
    assert {f"threadloader.{stage}" for stage in stages} <= {
        event.name for event in profile.events()
    }


@pytest.mark.parametrize(
    "batches, waited, cpu, workers, loss",
    [
        (500, 9, 10, 4, "waited 90%.*1.0 of 4 cores.*up to 4.0 times.*free-threaded"),
        (500, 5, 10, 4, "up to 2.0 times"),
        (500, 1, 10, 4, None),  # the loop hardly waits
        (500, 9, 10, 1, None),
        (500, 9, 39, 4, None),  # the cores are busy
        (500, 9, 1, 4, None),  # it waits for storage
        (50_000, 9, 10, 4, None),  # processes would be slower
    ],
)
def test_the_loss_to_the_gil(batches, waited, cpu, workers, loss):
    counters = Counters(batches, 0, 999, 10.0, waited, Times(10.0 * workers, cpu))
    said = counters.loss_to_the_gil(workers, False, cpus=8)
    assert re.search(loss, said) if loss else said is None


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="needs the GIL")
def test_that_loss_is_said_once(monkeypatch):
    monkeypatch.setattr("threadloader.engine.history.LOOK_SECONDS", 0)
    monkeypatch.setattr(Counters, "loss_to_the_gil", lambda *_: "the loss")
    loader = DataLoader(Samples(9), num_workers=2)
    with pytest.warns(UserWarning, match="the loss") as said:
        list(loader), list(loader)
    assert [each.filename for each in said] == [__file__]


def test_samples_that_mostly_wait_are_not_bound_by_the_gil():
    loader = DataLoader(Samples(64, lambda *_: time.sleep(0.005) or 0), 4, num_workers=4)
    list(loader)
    counters = loader._epoch_control.history.counters
    assert counters.gil_batches == -16
    counters.workers = Times(4 * counters.seconds, cpu=counters.seconds)  # as if on one whole core
    assert counters.summarise(4, False, cpus=8).bound_by == "storage"
    assert counters.loss_to_the_gil(4, False, cpus=8) is None
