import pickle
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils import data

from tests.integrations.checks import (
    assert_same_as_forked,
    indices,
    no_processes,
    numbers,
    rows,
    through_a_file,
)
from tests.loaders import Samples, Shards, forked_loader, run_script
from threadloader import DataLoader, convert

accelerate = pytest.importorskip("accelerate")
prepare_data_loader = accelerate.data_loader.prepare_data_loader

SETTINGS = [{}, {"use_seedable_sampler": True}, {"dispatch_batches": True}]


def prepare(loader, **settings):
    configuration = accelerate.DataLoaderConfiguration(**settings)
    return accelerate.Accelerator(dataloader_config=configuration).prepare(loader)


def seeded(**options):
    return DataLoader(numbers(), 2, shuffle=True, **{"num_workers": 2, "seed": 1, **options})


def epochs_of(loader, count=3):
    return [rows(loader) for _ in range(count)]


class Noise(data.IterableDataset):
    def __iter__(self):
        return (torch.tensor([index, 0]) for index in torch.randperm(12))


@pytest.mark.parametrize("settings", SETTINGS)
def test_prepared_batches_are_those_of_forked_workers(settings):
    def make(kind):
        return lambda: prepare(kind(numbers(), 5, shuffle=True, num_workers=2), **settings)

    for epoch in assert_same_as_forked(make(forked_loader), make(DataLoader)):
        assert sorted(indices(epoch)) == list(range(12))


def test_a_prepared_stream_is_that_of_forked_workers():
    def make(kind):
        return lambda: prepare(kind(Shards([4, 2]), 2, num_workers=2))

    assert_same_as_forked(make(forked_loader), make(DataLoader))


def test_torchs_own_loader_is_left_alone():
    prepare(seeded())
    assert type(prepare(data.DataLoader(numbers())).base_dataloader) is data.DataLoader


@pytest.mark.parametrize("workers", [0, 2])
def test_our_options_are_kept(workers):
    def load(dataset, index):
        return torch.full((3, 2, 2), 1 / (index - 1))

    options = {"on_error": "skip", "memory_format": torch.channels_last, "isolation": "none"}
    loader = prepare(DataLoader(Samples(4, load), 4, num_workers=workers, **options))
    with no_processes():
        (batch,) = loader
    assert batch[:, 0, 0, 0].tolist() == [-1, 1, 0.5]
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert (len(loader.stats().skipped), loader.isolation) == (1, "none")


@pytest.mark.parametrize("workers", [0, 2])
def test_seeded_epochs_go_on_as_they_would_have(workers):
    expected, loader = epochs_of(seeded()), seeded(num_workers=workers)
    with no_processes():
        assert [rows(loader), *epochs_of(prepare(loader), 2)] == expected
    assert expected[0] != expected[1] != expected[2]


def test_an_epoch_that_is_broken_off_counts():
    loader = prepare(seeded())
    next(iter(loader))
    assert rows(loader) == epochs_of(seeded())[1]


def test_skipping_first_batches_gives_the_rest_of_that_epoch():
    expected, loader = epochs_of(seeded(), 4), prepare(seeded())
    loader.set_epoch(2)
    rest = accelerate.skip_first_batches(loader, 2)
    with no_processes():
        assert (len(rest), rows(rest), rows(loader)) == (4, expected[2][4:], expected[3])


@pytest.mark.parametrize("dataset", [numbers(), Noise()], ids=["map", "stream"])
@pytest.mark.parametrize("first", [prepare, lambda loader: loader], ids=["prepared", "bare"])
def test_skipping_first_batches_without_a_seed(dataset, first):
    def make(kind):
        return lambda: accelerate.skip_first_batches(first(kind(dataset, 2, num_workers=1)), 2)

    assert_same_as_forked(make(forked_loader), make(DataLoader))


@pytest.mark.parametrize("delivered", [2, 6])
@pytest.mark.parametrize("settings", SETTINGS)
def test_a_prepared_loader_resumes(settings, delivered):
    def make():
        torch.manual_seed(0)
        return prepare(seeded(), **settings)

    expected, loader, resumed = sum(epochs_of(make()), []), make(), make()
    seen = rows(loader) + rows(islice(loader, delivered))
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    for epoch in range(1 + delivered // 6, 3):
        resumed.set_epoch(epoch)
        seen += rows(resumed)
    assert seen == expected


def test_save_state_holds_our_position(tmp_path):
    def make():
        configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(dataloader_config=configuration)
        return accelerator, accelerator.prepare(seeded())

    with no_processes():
        (accelerator, loader), (later, resumed) = make(), make()
        seen = rows(islice(loader, 2))
        accelerator.save_state(tmp_path)
        later.load_state(tmp_path)
        assert seen + rows(resumed) == rows(seeded())


@pytest.mark.parametrize("mesh", [None, "tensor parallel"])
def test_ranks_that_share_out_one_stream_draw_it_alike(monkeypatch, mesh):
    class Mesh:
        mesh_dim_names = ("tp",)

        def __getitem__(self, name):
            return SimpleNamespace(size=lambda: 2)

    shares = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        loader = DataLoader(Noise(), 2, num_workers=1, seed=1)
        place = {"num_processes": 2, "process_index": rank, "torch_device_mesh": mesh and Mesh()}
        shares.append(indices(prepare_data_loader(loader, **place)))
    if mesh:
        assert shares[0] == shares[1]
    assert sorted(shares[0] if mesh else shares[0] + shares[1]) == list(range(12))


def test_a_prepared_loader_pickles():
    loader = pickle.loads(pickle.dumps(prepare(seeded())))
    with no_processes():
        assert rows(loader) == rows(seeded())


def test_a_loader_that_was_prepared_first_converts():
    def make():
        return prepare(forked_loader(numbers(), 5, shuffle=True, num_workers=2))

    assert_same_as_forked(make, lambda: convert(make()))


def test_a_loader_that_was_built_before_the_import_stays_on_threads():
    run_script("""
        import threading, threadloader
        early = threadloader.DataLoader(range(2), num_workers=1, isolation="none",
                                        collate_fn=lambda _: threading.current_thread().name[:6])
        import accelerate
        assert list(accelerate.Accelerator().prepare(early)) == ["thread"] * 2
    """)


def test_a_subclasss_own_seed_does_not_become_the_option():
    class Sub(DataLoader):
        pass

    loader = Sub(numbers(), 2, shuffle=True, num_workers=2, seed=1)
    loader.seed = 7
    assert rows(prepare(loader)) == rows(seeded())


@pytest.mark.parametrize("settings", [{}, {"dispatch_batches": True}])
def test_a_skip_from_before_prepare_is_kept(settings):
    rest = prepare(accelerate.skip_first_batches(seeded(), 2), **settings)
    assert (len(rest), rows(rest)) == (4, rows(seeded())[4:])


def test_a_skip_from_before_prepare_counts_the_batches_of_all_ranks():
    def share(kind, rank, **options):
        rest = accelerate.skip_first_batches(kind(numbers(), 2, **options), 2)
        return indices(prepare_data_loader(rest, num_processes=2, process_index=rank))

    for rank in range(2):
        assert share(DataLoader, rank, seed=1) == share(data.DataLoader, rank)


def test_a_sharded_loader_skips_and_counts_epochs_as_it_does_alone():
    expected, loader = epochs_of(seeded(shard=True)), prepare(seeded(shard=True))
    next(iter(loader))
    assert rows(loader) == expected[1]
    loader.set_epoch(2)
    assert rows(accelerate.skip_first_batches(loader, 2)) == expected[2][4:]


@pytest.mark.parametrize("name", ["split_batches", "dispatch_batches"])
def test_settings_that_contradict_shard_are_named(name):
    with pytest.raises(ValueError, match=name):
        prepare(seeded(shard=True), **{name: True})


def test_load_state_goes_on_with_another_batch_size_or_dataset(tmp_path):
    def make(count, size):
        configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(dataloader_config=configuration)
        return accelerator, accelerator.prepare(DataLoader(numbers(count), size))

    (first, loader), (second, resized), (third, longer) = make(12, 2), make(12, 5), make(13, 2)
    rows(islice(loader, 2))
    first.save_state(tmp_path)
    second.load_state(tmp_path)
    assert indices(resized) == list(range(4, 12))
    with pytest.raises(ValueError, match="strict=False"):
        longer.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="starts epoch 0 again") as caught:
        longer.load_state_dict(loader.state_dict(), strict=False)
        third.load_state(tmp_path)
    assert len(caught) == 2 and indices(longer) == list(range(13))


def test_without_base_dataloader_its_wrapper_stays_and_there_is_a_warning():
    run_script("""
        import accelerate, pytest, threadloader
        module = accelerate.data_loader
        del module.DataLoaderAdapter  # as before 0.34
        with pytest.warns(UserWarning, match="accelerate 1.*no base_dataloader.*forks"):
            loader = threadloader.DataLoader(range(2))
        assert type(accelerate.Accelerator().prepare(loader)) is module.DataLoaderShard
        with pytest.raises(RuntimeError, match="shard=True"):
            accelerate.Accelerator().prepare(threadloader.DataLoader(range(2), shard=True))
    """)


def test_gather_for_metrics_cuts_nothing_off_when_the_last_batch_is_dropped():
    accelerator = accelerate.Accelerator()
    loader = accelerator.prepare(DataLoader(numbers(9, broken=[8]), 4, on_error="skip"))
    assert indices(map(accelerator.gather_for_metrics, loader)) == list(range(8))
