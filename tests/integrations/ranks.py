"""What each of the two ranks of test_two_ranks.py runs. One launch serves all, as it is slow."""

import os
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import accelerate
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import distributed as dist
from torch.utils.data import DistributedSampler
from torchvision import transforms as v1

from tests.integrations.checks import indices, no_processes, numbers, rows
from tests.integrations.training import fit
from tests.pictures import train_recipe
from threadloader import DataLoader, install
from threadloader.datasets import ImageFolder
from threadloader.order import group


def shuffled(workers=2, seed=1, **attributes):
    dataset, on_error = numbers(24, **attributes), "skip" if attributes else "raise"
    return DataLoader(dataset, 4, shuffle=True, num_workers=workers, seed=seed, on_error=on_error)


def sharded(batch_size=4):
    return DataLoader(numbers(25), batch_size, shuffle=True, num_workers=2, seed=1, shard=True)


def refusal(function, *arguments):
    try:
        function(*arguments)
    except (ValueError, RuntimeError) as error:
        return str(error)


def with_seed(seed):
    list(DataLoader(range(8), 2, shuffle=True, seed=seed, shard=True))


def after_looks(rank):
    """The batches of the passes that follow one which the ranks have made alone, or together."""

    def run(first_pass, barrier=True, loader=None, prepare=lambda loader: loader):
        dist.barrier()
        loader = loader or sharded()
        first_pass(loader)
        if barrier:
            dist.barrier()
        loader = prepare(loader)
        return [rows(loader), rows(loader)]

    def alone(count, times=1):
        return lambda loader: [rows(islice(loader, count)) for _ in range(times * (rank == 0))]

    def train_briefly(loader):
        for _ in islice(loader, 2):
            dist.all_reduce(torch.ones(1))
        time.sleep(2 * group.PATIENCE_SECONDS * rank)

    head, resumed = sharded(), sharded()
    seen = rows(islice(head, 2))
    resumed.load_state_dict(head.state_dict())
    results = {"together": run(lambda loader: rows(islice(loader, 2)), barrier=False)}
    with mock.patch.object(group, "PATIENCE_SECONDS", 0.2):
        results |= {
            "alone": run(alone(2)),
            "alone, no barrier": run(alone(2), barrier=False),
            "alone, twice": run(alone(1, times=2)),
            "before prepare": run(alone(2), prepare=accelerate.Accelerator().prepare),
            "resumed": run(alone(1), loader=resumed),
            "training": run(train_briefly, barrier=False),
            "whole pass": refusal(run, alone(None)),
        }
    results["resumed"][0][:0] = seen
    dist.barrier()
    return results


def as_peers(folder):
    """Both ranks are given the first share of two, as tensor-parallel peers are."""
    dataset = ImageFolder(folder / "pictures", train_recipe(v1))

    def images(rank, **options):
        torch.manual_seed(0)
        sampler = DistributedSampler(dataset, 2, rank, shuffle=False)
        return next(iter(DataLoader(dataset, 4, sampler=sampler, num_workers=1, **options)))[0]

    options = [{"seed": 1}, {"seed": 1, "native": False}, {}]
    return [images(0, **each) for each in options]


def with_one_bad_file():
    loader = DataLoader(numbers(515, broken=[514]), 256, shard=True, on_error="skip")
    return [indices([batch]) for batch in loader]


def gathered_with_skip(kind, objects=False, **settings):
    configuration = accelerate.DataLoaderConfiguration(**settings)
    accelerator = accelerate.Accelerator(dataloader_config=configuration)
    options = {"on_error": "skip"} if kind is DataLoader else {}
    loader = accelerator.prepare(kind(numbers(22, broken=[1, 6, 17, 20]), 4, **options))
    with install(on_error="skip"):
        shares = (batch[:, 0].tolist() if objects else batch[:, 0] for batch in loader)
        return [int(index) for each in shares for index in accelerator.gather_for_metrics(each)]


def validated():
    class Model(LightningModule):
        def validation_step(self, batch, _):
            values = {"mean": batch.double().mean(), "accuracy": 1.0}
            self.log_dict(values, batch_size=len(batch), sync_dist=True)

    place = {"strategy": "ddp", "devices": 2, "plugins": LightningEnvironment()}
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **place)
    return trainer.validate(Model(), DataLoader(range(21), 4, shard=True), verbose=False)[0]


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
        "skipping": [
            gathered_with_skip(DataLoader),
            gathered_with_skip(DataLoader, objects=True),
            gathered_with_skip(DataLoader, even_batches=False),
            gathered_with_skip(torch.utils.data.DataLoader),
        ],
        "dispatched, skipping": [
            refusal(partial(gathered_with_skip, kind, dispatch_batches=True))
            for kind in (DataLoader, torch.utils.data.DataLoader)
        ],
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
        "validated": validated(),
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
    results["looks"] = after_looks(rank)
    results["plain"] = {"peers": as_peers(folder), "one bad file": with_one_bad_file()}
    results["seeds"] = {"same": [refusal(with_seed, 5), refusal(with_seed, 6)]}
    results["seeds"]["rank"] = refusal(with_seed, rank)
    dist.barrier()
    torch.save(results, folder / f"rank{rank}.pt")
