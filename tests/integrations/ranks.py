"""What each of the two ranks of test_two_ranks.py runs. One launch serves all, as it is slow."""

import os
import sys
import warnings
from itertools import islice
from pathlib import Path

import accelerate
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from tests.integrations.checks import no_processes, numbers, rows
from tests.integrations.training import fit
from threadloader import DataLoader


def shuffled(workers=2, seed=1, **attributes):
    dataset = numbers(24, **attributes)
    return DataLoader(dataset, 4, shuffle=True, num_workers=workers, seed=seed, on_error="skip")


def sharded(batch_size=4):
    return DataLoader(numbers(25), batch_size, shuffle=True, num_workers=2, seed=1, shard=True)


def warnings_about(seed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = DataLoader(range(8), 2, shuffle=True, seed=seed, shard=True)
        list(loader), list(loader)
    return [str(each.message) for each in caught]


def gathered_for_metrics():
    accelerator = accelerate.Accelerator()
    return rows(map(accelerator.gather_for_metrics, accelerator.prepare(sharded())))


def under_accelerate():
    def prepare(loader, **settings):
        configuration = accelerate.DataLoaderConfiguration(**settings)
        return accelerate.Accelerator(dataloader_config=configuration).prepare(loader)

    def two_epochs(loader):
        return [rows(loader), rows(loader)]

    def interrupted(**settings):
        loader, resumed = prepare(shuffled(), **settings), prepare(shuffled(), **settings)
        first, seen = rows(loader), rows(islice(loader, 1))
        resumed.load_state_dict(loader.state_dict())
        return [first, seen + rows(resumed)]

    torch.manual_seed(int(os.environ["RANK"]))
    return {
        "unseeded": two_epochs(prepare(shuffled(seed=None))),
        "seeded": two_epochs(prepare(shuffled())),
        "seeded, no workers": two_epochs(prepare(shuffled(workers=0))),
        "seeded, resumed": interrupted(),
        "sharded": two_epochs(prepare(sharded())),
        "gathered": gathered_for_metrics(),
        "split": two_epochs(prepare(shuffled(), split_batches=True)),
        "dispatched": two_epochs(prepare(shuffled(), dispatch_batches=True)),
        "dispatched, resumed": interrupted(dispatch_batches=True),
    }


def under_lightning(folder):
    def ddp(*args, **options):
        return fit(*args, **options, strategy="ddp", devices=2, plugins=LightningEnvironment())

    def make():
        return shuffled(broken=[5])

    return {
        "whole": ddp(make, folder / "steps"),
        "sharded": ddp(sharded, folder / "sharded"),
        "folder": str(folder),
        "built outside": ddp(make, folder / "epochs", saving="epoch", in_hook=False),
        **{step: ddp(make, resume=folder / f"steps/step={step}.ckpt") for step in (2, 3, 4)},
        6: ddp(make, resume=folder / "epochs/step=6.ckpt"),
    }


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.distributed.init_process_group(
        "gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2
    )
    with no_processes():
        results = {"accelerate": under_accelerate(), "lightning": under_lightning(folder)}
    results["seeds"] = {
        "5": warnings_about(5),
        "6": warnings_about(6),
        "rank": warnings_about(rank),
    }
    torch.save(results, folder / f"rank{rank}.pt")
