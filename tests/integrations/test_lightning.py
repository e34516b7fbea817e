from contextlib import nullcontext

import pytest
import torch

from tests.integrations.checks import no_processes, noisy, numbers, rows
from tests.loaders import forked_loader
from threadloader import DataLoader, install
from threadloader.settings import Settings

lightning = pytest.importorskip("lightning")

from tests.integrations.training import Recorder, epoch_rows, fit  # noqa: E402


@pytest.mark.parametrize("persistent", [False, True])
def test_fit_gets_the_batches_of_forked_workers(persistent, monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # so that they are gone again afterwards

    def run(kind):
        lightning.seed_everything(4, workers=True)
        options = {"shuffle": True, "num_workers": 2, "persistent_workers": persistent}
        return fit(lambda: kind(numbers(), 4, **options))

    with no_processes():
        ours = run(DataLoader)
    assert ours == run(forked_loader)
    for epoch in range(3):
        assert sorted(index for index, _ in epoch_rows(ours, epoch)) == list(range(12))


@pytest.mark.parametrize(
    ("saving", "settings", "steps"),
    [
        ("step", {}, [2, 3, 4]),
        ("epoch", {}, [3, 6]),
        ("epoch", {"limit_train_batches": 2}, [4]),
        ("epoch", {"reload_dataloaders_every_n_epochs": 1}, [3, 6]),
        ("validation", {"limit_val_batches": 1}, [3]),
    ],
)
def test_a_resumed_fit_goes_on_with_the_next_batch(tmp_path, saving, settings, steps):
    def make():
        return DataLoader(numbers(), 4, shuffle=True, num_workers=2, seed=1)

    with no_processes():
        whole = fit(make, tmp_path, saving=saving, **settings)
        for step in steps:
            rest = fit(make, resume=tmp_path / f"step={step}.ckpt", **settings)
            assert rest == {"steps": whole["steps"][step:], "weight": whole["weight"]}
    assert len({str(epoch_rows(whole, epoch)) for epoch in range(3)}) == 3


def test_a_loader_that_is_made_anew_for_each_epoch_goes_on_counting():
    def make():
        return DataLoader(numbers(), 4, shuffle=True, num_workers=2, seed=1)

    assert fit(make, reload_dataloaders_every_n_epochs=1) == fit(make)


@pytest.mark.parametrize("kind", [DataLoader, type("Sub", (DataLoader,), {})])
def test_rebuilding_with_another_sampler_keeps_the_options(kind):
    loader = kind(numbers(), 4, on_error="skip", seed=1)
    rebuilt = lightning.pytorch.utilities.data._update_dataloader(loader, range(12))
    settings = Settings.of(rebuilt)
    assert (type(rebuilt), settings.on_error, settings.seed) == (kind, "skip", 1)


def orders(run):
    return [[index for index, _ in epoch_rows(run, epoch)] for epoch in range(3)]


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("settings", [{}, {"limit_val_batches": 1}], ids=["plain", "validating"])
def test_a_fit_resumes_with_another_batch_size(tmp_path, shard, settings):
    def maker(size):
        return lambda: DataLoader(numbers(), size, shuffle=True, seed=1, shard=shard)

    whole = fit(maker(4), tmp_path, **settings)
    for step, size in [(2, 1), (2, 12), (3, 2), (3, 6), (4, 5)]:
        rest = fit(maker(size), resume=tmp_path / f"step={step}.ckpt", **settings)
        assert orders({"steps": whole["steps"][:step] + rest["steps"]}) == orders(whole)


@pytest.mark.parametrize("seed", [None, 1])
def test_a_fit_on_another_dataset_starts_the_epoch_again(tmp_path, seed):
    fit(lambda: DataLoader(numbers(), 4, shuffle=True, seed=seed), tmp_path)
    with pytest.warns(UserWarning, match="starts epoch 1 again: dataset_length was 12 and is 20"):
        rest = fit(lambda: DataLoader(numbers(20), 4, seed=seed), resume=tmp_path / "step=5.ckpt")
    assert orders(rest) == [[], list(range(20)), list(range(20))]


@pytest.mark.parametrize("in_hook", [False, True])
def test_lightning_can_rebuild_a_sharded_loader(in_hook):
    def make():
        return DataLoader(numbers(), batch_size=5, shuffle=True, drop_last=True, shard=True, seed=1)

    assert orders(fit(make, in_hook=in_hook, overfit_batches=1)) == [list(range(5))] * 3
    model = Recorder(make)
    model.predict_dataloader, model.predict_step = make, lambda batch: batch
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    predictions = trainer.predict(model, None if in_hook else make())
    assert sorted(index for index, _ in rows(predictions)) == list(range(12))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (noisy(self, index) for index in torch.randperm(12).tolist())


@pytest.mark.parametrize(
    ("saving", "settings", "steps"),
    [
        ("step", {}, [1, 2, 3, 4]),
        ("epoch", {}, [3, 6]),
        ("epoch", {"reload_dataloaders_every_n_epochs": 1}, [3]),
        ("validation", {"limit_val_batches": 1}, [3]),
        ("validation", {"limit_val_batches": 1, "val_check_interval": 2}, [2, 5]),
    ],
)
def test_a_resumed_stream_has_the_batch_that_was_read_ahead(tmp_path, saving, settings, steps):
    def make():
        return DataLoader(Stream(), 4, num_workers=1, seed=1)

    whole = fit(make, tmp_path, saving=saving, **settings)
    loader = make()
    assert [epoch_rows(whole, epoch) for epoch in range(3)] == [rows(loader) for _ in range(3)]
    for step in steps:
        rest = fit(make, resume=tmp_path / f"step={step}.ckpt", **settings)
        assert rest == {"steps": whole["steps"][step:], "weight": whole["weight"]}


def test_a_state_from_after_the_fit_has_that_batch_too():
    loader, resumed = (DataLoader(Stream(), 4, seed=1) for _ in range(2))
    seen = epoch_rows(fit(lambda: loader, max_steps=1), 0)
    resumed.load_state_dict(loader.state_dict())
    assert seen + rows(resumed) == rows(DataLoader(Stream(), 4, seed=1))


class Unsized(torch.utils.data.BatchSampler):
    def __len__(self):
        raise NotImplementedError


@pytest.mark.parametrize("batches", [torch.utils.data.BatchSampler, Unsized])
@pytest.mark.parametrize("installed", [False, True])
def test_predictions_are_labelled_with_the_samples_that_were_not_skipped(installed, batches):
    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, indices, *_):
            assert indices == prediction[:, 0].tolist()

        def write_on_epoch_end(self, trainer, model, predictions, indices):
            written.extend(indices)

    dataset, written = numbers(broken=[1, 3, 4, 5, 11]), []
    sampler = batches(torch.utils.data.SequentialSampler(dataset), 3, False)
    if installed:
        loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, num_workers=2)
    else:
        loader = DataLoader(dataset, batch_sampler=sampler, num_workers=2, on_error="skip")
    model = Recorder(None)
    model.predict_step = lambda batch: batch
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    with install(on_error="skip") if installed else nullcontext():
        lightning.Trainer(callbacks=Writer("batch_and_epoch"), **quiet).predict(model, loader)
    assert written == [[[0, 2], [6, 7, 8], [9, 10]]]
