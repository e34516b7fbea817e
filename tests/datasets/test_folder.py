import os
import pickle
import re
from pathlib import Path

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.images.rendering import orientation_tag
from tests.loaders import needs_posix
from tests.pictures import encode, eval_recipe, make_folder, picture
from threadloader import datasets, transforms
from threadloader.datasets import ImageFolder


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def listed(root, **options):
    return [
        Path(path).relative_to(root).as_posix() for path, _ in ImageFolder(root, **options).samples
    ]


def assert_lists_as_torchvision(root, **options):
    ours, theirs = ImageFolder(root, **options), torchvision.datasets.ImageFolder(root, **options)
    for name in ("root", "classes", "class_to_idx", "samples", "imgs", "targets"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert len(ours) == len(theirs)


def test_the_package_exports_two_names():
    assert sorted(datasets.__all__) == ["ImageFolder", "MNIST"]


def test_real_photos_list_as_in_torchvision(shared_data):
    assert_lists_as_torchvision(shared_data("imagenet"))


# Characters on either side of "/", since torchvision sorts whole paths and not their parts.
words = st.text("a-0 Zé猫", min_size=1, max_size=2)
if os.name == "nt":  # which drops a name's final spaces
    words = words.filter(lambda word: not word.endswith(" "))
endings = st.sampled_from([".jpg", ".JPEG", ".Png", ".tiff", ".txt", ".jpg.bak"])
paths = st.builds(
    lambda parts, end: "/".join(parts) + end, st.lists(words, min_size=2, max_size=5), endings
)


@settings(max_examples=60)
@given(st.lists(paths, min_size=1, max_size=15), st.sampled_from([Path, str, "{}/".format]))
def test_any_clean_tree_lists_as_in_torchvision(tmp_path_factory, files, spell):
    root = spell(touch(tmp_path_factory.mktemp("tree"), "stray.jpg", *files))
    assert_lists_as_torchvision(root, allow_empty=True)
    assert_lists_as_torchvision(root, allow_empty=True, is_valid_file=lambda path: "0." in path)


def test_samples_equal_torchvisions(tmp_path):
    options = {"transform": eval_recipe(transforms), "target_transform": str}
    theirs = torchvision.datasets.ImageFolder(make_folder(tmp_path), **options)
    ours = pickle.loads(pickle.dumps(ImageFolder(tmp_path, **options)))
    for (image, label), (their_image, their_label) in zip(ours, theirs, strict=True):
        assert torch.equal(image, their_image) and label == their_label


def test_expands_the_home_folder_and_keeps_relative_paths(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(touch(tmp_path, "set/cat/1.jpg")))
    monkeypatch.chdir(tmp_path)
    for root in ("~/set", Path("set"), "./set"):
        assert_lists_as_torchvision(root)
    assert len(ImageFolder(Path("~/set"))) == 1


def test_lists_formats_that_torchvision_passes_over(tmp_path):
    files = ["cat/1.avif", "cat/2.GIF", "cat/3.jfif", "cat/4.mpo"]
    assert listed(touch(tmp_path, *files)) == files


@needs_posix
def test_a_name_that_is_not_valid_text_loads(tmp_path):
    path = touch(tmp_path, "cat/notes.txt") / "cat" / os.fsdecode(b"caf\xe9.jpg")
    try:
        path.write_bytes(encode(picture(6, 5)))
    except OSError:
        pytest.skip("this file system takes only valid names")
    assert ImageFolder(tmp_path)[0][0].size == (6, 5)


def test_passes_over_litter_but_no_hidden_image(tmp_path):
    litter = ["cat/._1.jpg", "cat/.ipynb_checkpoints/1.jpg", "cat/__MACOSX/1.jpg", ".cache/lock"]
    litter += ["__MACOSX/cat/._1.jpg", ".ipynb_checkpoints/1.jpg", ".DS_Store"]
    kept = [".22 rifle/1.jpg", "cat/.2.jpg", "cat/1.jpg"]
    assert listed(touch(tmp_path, *litter, *kept)) == kept
    assert listed(tmp_path, is_valid_file=lambda path: path.endswith("jpg")) == kept
    assert ImageFolder(tmp_path, allow_empty=True).class_to_idx == {".22 rifle": 0, "cat": 1}


@needs_posix
def test_follows_links(tmp_path):
    root = touch(tmp_path, "set/cat/1.jpg", "store/2.jpg") / "set"
    for link in ("dog", "cat/more", "cat/again"):
        (root / link).symlink_to(tmp_path / "store")
    (root / "cat/3.jpg").symlink_to(tmp_path / "store/2.jpg")
    (root / "cat/dangling.jpg").symlink_to("nowhere")
    assert_lists_as_torchvision(root)
    with pytest.raises(FileNotFoundError, match=r"dangling.jpg \(index 2\)"):
        ImageFolder(root)[2]


@needs_posix
@pytest.mark.parametrize("place", ["loop", "cat/loop", "cat/deep/loop"])
@pytest.mark.parametrize("target", [".", "..", "../..", "loop", "/"])
def test_a_loop_ends_and_brings_in_nothing(tmp_path, place, target):
    files = ["cat/1.jpg", "cat/deep/2.jpg", "dog/3.jpg"]
    root = touch(touch(tmp_path, "val/cat/4.jpg") / "train", *files)
    (root / place).symlink_to(target)
    assert listed(root) == files
    assert ImageFolder(root).classes == ["cat", "dog"]


@needs_posix
def test_two_folders_that_link_to_each_other(tmp_path):
    touch(tmp_path, "a/1.jpg", "b/2.jpg")
    (tmp_path / "a/b").symlink_to("../b")
    (tmp_path / "b/a").symlink_to("../a")
    assert listed(tmp_path) == ["a/1.jpg", "a/b/2.jpg", "b/2.jpg", "b/a/1.jpg"]


def test_errors_name_the_folder_and_the_remedy(tmp_path):
    touch(tmp_path, "cat/1.jpg", "dog/._1.jpg", "eel/notes.txt")
    root = re.escape(str(tmp_path))
    with pytest.raises(FileNotFoundError, match=f"dog, eel in {root}.*allow_empty=True"):
        ImageFolder(tmp_path)
    with pytest.raises(FileNotFoundError, match=f"class folder in {root}.cat.*its parent"):
        ImageFolder(tmp_path / "cat")
    with pytest.raises(FileNotFoundError, match="absent"):
        ImageFolder(tmp_path / "absent")
    with pytest.raises(OSError, match=r"1.jpg \(index 0\): the file is empty"):
        ImageFolder(tmp_path, allow_empty=True)[0]
    with pytest.raises(ValueError, match="exif_orientation.*loader"):
        ImageFolder(tmp_path, loader=str, exif_orientation=True)


def test_a_folder_that_cannot_be_read_is_not_passed_over(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    touch(tmp_path, "cat/1.jpg", "cat/locked/2.jpg")
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="locked"):
        patch.setattr(os, "scandir", scandir)
        ImageFolder(tmp_path)


def test_samples_can_be_edited_or_replaced(tmp_path):
    dataset = ImageFolder(touch(tmp_path, "a/1.jpg", "b/2.jpg"), loader=os.path.basename)
    dataset.imgs.append(("c/3.jpg", 7))
    del dataset.samples[0]
    assert list(dataset) == [("2.jpg", 1), ("3.jpg", 7)]
    dataset.samples = [("d/4.jpg", 0)]
    assert (len(dataset), dataset[0]) == (1, ("4.jpg", 0))


def test_orientation_applies_only_with_the_switch(tmp_path):
    picture(6, 4).save(touch(tmp_path, "cat/1.jpg") / "cat/1.jpg", exif=orientation_tag(6))
    assert ImageFolder(tmp_path)[0][0].size == (6, 4)
    assert ImageFolder(tmp_path, exif_orientation=True)[0][0].size == (4, 6)
