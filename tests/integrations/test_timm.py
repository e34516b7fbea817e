import pytest
import torch

from tests.integrations.checks import assert_same_as_forked, no_processes
from tests.loaders import assert_same, seed_everything
from tests.pictures import make_folder
from threadloader import convert, install

timm_data = pytest.importorskip("timm.data")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(make_folder(tmp_path_factory.mktemp("pictures"), count=12, classes=12))


def create_loader(folder, **options):
    return timm_data.create_loader(
        timm_data.create_dataset("", folder),
        input_size=(3, 32, 32),
        batch_size=4,
        is_training=True,
        auto_augment="rand-m9-mstd0.5",
        re_prob=0.5,
        num_workers=2,
        device=torch.device("cpu"),
        **options,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"use_prefetcher": True},
        {"use_prefetcher": False, "persistent_workers": False},
        {"use_prefetcher": True, "use_multi_epochs_loader": True},
    ],
    ids=["prefetcher", "plain", "multi-epochs"],
)
def test_a_converted_loader_gives_the_batches_of_forked_workers(folder, options):
    def make():
        return create_loader(folder, **options)

    for epoch in assert_same_as_forked(make, lambda: convert(make()), epochs=3):
        assert sorted(torch.cat([labels for _, labels in epoch]).tolist()) == list(range(12))


def test_a_multi_epochs_loader_that_has_started_converts(folder):
    loader = create_loader(folder, use_prefetcher=False, use_multi_epochs_loader=True)
    next(iter(loader))
    with no_processes():
        converted = convert(loader)
        assert sorted(torch.cat([labels for _, labels in converted]).tolist()) == list(range(12))
    assert converted.stats().batches == 3


def test_install_and_mixup_in_the_collate_fn(folder):
    def run():
        seed_everything(3)
        mixup = timm_data.FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=12)
        return list(create_loader(folder, use_prefetcher=True, collate_fn=mixup))

    with install(), no_processes():
        ours = run()
    assert_same(ours, run())
