import pytest
from torchvision import transforms as v1

from tests.cache.loading import settle, watch_reads
from tests.pictures import eval_recipe, make_folder
from threadloader import DataLoader
from threadloader.datasets import ImageFolder


@pytest.fixture
def make(tmp_path):
    make_folder(tmp_path, 8), settle()

    def make(**options):
        return DataLoader(ImageFolder(tmp_path, eval_recipe(v1)), 4, cache="1MB", **options)

    return make


@pytest.mark.parametrize("shard", [False, True])
def test_accelerate_prepares_and_skips_with_the_same_cache(make, monkeypatch, shard):
    accelerate = pytest.importorskip("accelerate")
    reads, loader = watch_reads(monkeypatch), make(shard=shard, num_workers=2)
    prepared = accelerate.Accelerator().prepare(loader)
    list(prepared), list(accelerate.skip_first_batches(prepared, 1))
    list(accelerate.Accelerator().prepare(loader))
    assert len(reads) == 8
    loader.close()
    assert prepared.stats().cache_bytes == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("in_hook", [False, True])
def test_lightning_reloads_and_rebuilds_with_the_same_cache(make, monkeypatch, in_hook):
    pytest.importorskip("lightning")
    from tests.integrations.training import Recorder, fit

    monkeypatch.setattr(Recorder, "training_step", lambda self, *_: self.weight.sum())
    monkeypatch.setattr(Recorder, "validation_step", lambda self, *_: None)
    reads, loaders = watch_reads(monkeypatch), []

    def shuffled():
        loaders.append(make(shuffle=True))
        return loaders[-1]

    # A distributed sampler makes it rebuild the loader, as on several ranks.
    connector = "lightning.pytorch.trainer.connectors.data_connector._DataConnector"
    monkeypatch.setattr(f"{connector}._requires_distributed_sampler", lambda *_: True)
    monkeypatch.setattr(f"{connector}._resolve_sampler", lambda *_, **__: range(8))
    settings = {"limit_val_batches": 2} if in_hook else {}
    fit(shuffled, in_hook=in_hook, reload_dataloaders_every_n_epochs=1, **settings)
    assert (len(loaders), len(reads)) == ((6, 16) if in_hook else (1, 8))
    assert loaders[0].stats().batches == 0
