"""Accelerate and Lightning's DDP on two gloo ranks. ranks.py is what they run."""

import subprocess
import sys

import pytest
import torch

from tests.integrations.checks import ROOT, child_environment, free_port, rows
from tests.loaders import assert_same
from tests.pictures import make_folder

pytest.importorskip("accelerate")
pytest.importorskip("lightning")

from tests.integrations.ranks import sharded, shuffled
from tests.integrations.training import epoch_rows, fit


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    make_folder(folder / "pictures")
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with open(folder / "log", "w") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.integrations.ranks", folder],
                cwd=ROOT,
                env=child_environment(RANK=rank, LOCAL_RANK=rank, LOCAL_WORLD_SIZE=2, **shared),
                stdout=log,
                stderr=log,
            )
            for rank in range(2)
        ]
    try:
        for process in processes:
            assert process.wait(timeout=600) == 0, (folder / "log").read_text()
    finally:
        for process in processes:
            process.kill()
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return lambda framework, run: [each[framework][run] for each in ranks]


@pytest.mark.parametrize("run", ["unseeded", "seeded", "split", "dispatched"])
def test_accelerates_shards_are_disjoint_and_complete(results, run):
    first, second = results("accelerate", run)
    orders = [[index for index, _ in first[epoch] + second[epoch]] for epoch in range(2)]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(24))


def test_seeded_draws_differ_between_ranks_and_epochs(results):
    draws = [draw for rank in results("accelerate", "seeded") for each in rank for _, draw in each]
    assert len(set(draws)) == 48


@pytest.mark.parametrize("run", ["seeded, no workers", "seeded, resumed", "dispatched, resumed"])
def test_the_seed_alone_decides_under_accelerate(results, run):
    assert results("accelerate", run) == results("accelerate", run.partition(",")[0])


def test_lightning_injects_its_sampler_and_keeps_our_options(results):
    first, second = results("lightning", "whole")
    epochs = [epoch_rows(first, epoch) + epoch_rows(second, epoch) for epoch in range(3)]
    for epoch in epochs:
        assert sorted(index for index, _ in epoch) == [i for i in range(24) if i != 5]
    assert len({draw for epoch in epochs for _, draw in epoch}) == 3 * 23
    assert results("lightning", "built outside") == [first, second]


@pytest.mark.parametrize("step", [2, 3, 4, 6])
def test_both_ranks_resume_from_lightnings_one_checkpoint(results, step):
    for rest, whole in zip(results("lightning", step), results("lightning", "whole"), strict=True):
        assert rest == {"steps": whole["steps"][step:], "weight": whole["weight"]}


def test_ranks_with_different_seeds_are_refused(results):
    assert results("seeds", "same") == [[None, None]] * 2
    (error,) = filter(None, results("seeds", "rank"))
    assert "one seed for all ranks" in error


@pytest.mark.parametrize(
    "run, epoch",
    [
        *((f"alone{how}", 0) for how in ("", ", no barrier", ", twice")),
        ("before prepare", 0),
        ("resumed", 0),
        ("together", 1),
        ("training", 1),
    ],
)
def test_a_pass_that_is_broken_off_counts_only_if_all_ranks_made_it(results, run, epoch):
    loader, (first, second) = sharded(), results("looks", run)
    expected = [sorted(rows(loader)) for _ in range(3)][epoch : epoch + 2]
    assert [sorted(first[number] + second[number]) for number in range(2)] == expected


def test_a_whole_pass_on_one_rank_is_refused_at_the_next(results):
    (error,) = filter(None, results("looks", "whole pass"))
    assert "set_epoch" in error


def test_ranks_with_the_same_share_get_the_same_pixels(results):
    assert_same(*results("plain", "peers"))


def test_one_bad_file_costs_no_rank_a_step(results):
    first, second = results("plain", "one bad file")
    assert len(first) == len(second) == 2 and sorted(sum(first + second, [])) == list(range(514))


def test_lightnings_means_hold_for_unequal_shares(results):
    assert results("lightning", "validated") == [{"mean": 10, "accuracy": 1}] * 2


def test_gather_for_metrics_gives_each_good_sample_once(results):
    good = [index for index in range(22) if index not in (1, 6, 17, 20)]
    assert results("accelerate", "skipping") == [[good] * 4] * 2


def test_dispatching_is_refused_with_skip(results):
    for error in sum(results("accelerate", "dispatched, skipping"), []):
        assert "dispatch_batches=False" in error


def test_neither_framework_shards_a_second_time(results):
    loader = sharded()
    expected = [sorted(rows(loader)) for _ in range(3)]
    first, second = results("accelerate", "sharded")
    assert [sorted(first[epoch] + second[epoch]) for epoch in range(2)] == expected[:2]
    assert [sorted(each) for each in results("accelerate", "gathered")] == [expected[0]] * 2
    first, second = results("lightning", "sharded")
    assert [sorted(epoch_rows(first, n) + epoch_rows(second, n)) for n in range(3)] == expected
    assert len(first["steps"]) == len(second["steps"]) == 12


@pytest.mark.parametrize("run, step", [("sharded", 2), ("sharded", 4), ("steps", 2)])
def test_lightning_goes_from_two_ranks_to_one(results, run, step):
    make, count = (lambda: sharded(3), 25) if run == "sharded" else (shuffled, 24)
    rest = fit(make, resume=f"{results('lightning', 'folder')[0]}/{run}/step={step}.ckpt")
    ranks = results("lightning", "whole" if run == "steps" else run)
    both = {"steps": [each for rank in ranks for each in rank["steps"][:step]] + rest["steps"]}
    for epoch in range(3):
        seen = [index for index, _ in epoch_rows(both, epoch)]
        assert sorted({*seen, 5}) == list(range(count)) and len(seen) == len(set(seen))
