import pytest

from tests.integrations.checks import no_processes, numbers
from tests.loaders import forked_loader
from threadloader import DataLoader
from threadloader.settings import Settings

lightning = pytest.importorskip("lightning")

from tests.integrations.training import epoch_rows, fit  # noqa: E402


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
