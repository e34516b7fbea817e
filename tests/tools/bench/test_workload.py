import sys
from dataclasses import replace

import pytest
import torch

from tests.loaders import needs_posix
from threadloader.tools.bench import BenchError
from threadloader.tools.bench import workload as module
from threadloader.tools.bench.workload import default_library, folder_or_generated, read_into_cache


def test_both_libraries_give_the_same_samples(workload):
    ours = replace(workload, library="threadloader")
    assert ours.samples() == workload.samples()
    assert type(ours.dataset()).__module__.startswith("threadloader")
    torch.testing.assert_close(ours.dataset()[0], workload.dataset()[0], atol=0.02, rtol=0)


@pytest.mark.parametrize(("recipe", "repeats"), [("train", False), ("eval", True)])
def test_only_the_train_recipe_is_random(workload, recipe, repeats):
    dataset = replace(workload, recipe=recipe).dataset()
    assert torch.equal(dataset[0][0], dataset[0][0]) == repeats


def test_a_large_folder_is_cut_to_a_fixed_sample(workload, monkeypatch):
    monkeypatch.setattr(module, "MAX_FILES", 3)
    assert len(set(workload.indices())) == 3
    assert workload.indices() == workload.indices()


def test_torchvision_is_used_only_where_it_is_installed(monkeypatch):
    assert default_library() == "torchvision"
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert default_library() == "threadloader"


def test_generated_photos_are_removed_afterwards(monkeypatch):
    monkeypatch.setattr(module, "GENERATED_FILES", 2)
    with folder_or_generated(None) as folder:
        assert len(list(folder.glob("*/*.jpg"))) == 2
    assert not folder.exists()


@pytest.mark.parametrize("library", ["torchvision", "threadloader"])
@pytest.mark.parametrize("name", ["missing", "flat/1.jpg", "flat", "no_images"])
def test_a_bad_folder_is_named_with_the_layout_expected(workload, tmp_path, library, name):
    (tmp_path / "no_images" / "cats").mkdir(parents=True)
    (tmp_path / "flat").mkdir()
    (tmp_path / "flat" / "1.jpg").touch()
    with pytest.raises(BenchError, match="one subfolder per class") as raised:
        replace(workload, folder=tmp_path / name, library=library).dataset()
    assert str(tmp_path / name) in str(raised.value)


@needs_posix
def test_an_unreadable_file_is_named(workload, tmp_path):
    (tmp_path / "cats").mkdir()
    (tmp_path / "cats" / "dangling.jpg").symlink_to(tmp_path / "nowhere")
    with pytest.raises(BenchError, match="cannot read .*dangling.jpg"):
        read_into_cache(replace(workload, folder=tmp_path))
