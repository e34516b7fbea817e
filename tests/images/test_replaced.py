"""Programs that put functions of their own into Pillow and torchvision."""

import functools
import io
import pkgutil

import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.images.rendering import needs_kernel
from tests.loaders import Samples, assert_matches_fork, run_script
from tests.pictures import encode, make_folder, picture
from threadloader import DataLoader
from threadloader.images.replaced import replaced_function

pytestmark = needs_kernel

PHOTO = encode(picture(83, 61))


def inverting(function):
    @functools.wraps(function)
    def replacement(*arguments, **options):
        result = function(*arguments, **options)
        return ImageOps.invert(result) if isinstance(result, Image.Image) else 1 - result

    return replacement


def replace(monkeypatch, name):
    owner, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    monkeypatch.setattr(owner, attribute, inverting(getattr(owner, attribute)))


def recipe():
    steps = [v1.Resize(30), v1.CenterCrop(24), v1.ColorJitter(contrast=(0.5, 0.5))]
    return v1.Compose([*steps, v1.ToTensor(), v1.Normalize([0.5] * 3, [0.2] * 3)])


NAMES = [
    "PIL.Image.Image.resize",
    "PIL.Image.Image.crop",
    "PIL.Image.blend",
    "PIL.Image.open",
    "torchvision.transforms.Compose.__call__",
    "torchvision.transforms.functional.to_tensor",
    "torchvision.transforms.functional.normalize",
    "torchvision.transforms._functional_pil.resize",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_replacement_runs_in_any_dataset(monkeypatch, tmp_path, name):
    folder = datasets.ImageFolder(make_folder(tmp_path, 4), recipe())
    own = Samples(4, lambda *_: folder.transform(Image.open(io.BytesIO(PHOTO))))
    list(DataLoader(own, num_workers=1))  # whatever is remembered from before must not count
    replace(monkeypatch, name)
    assert_matches_fork(lambda: own, epochs=1)
    assert_matches_fork(lambda: folder, epochs=1)


def test_a_replacement_from_before_the_first_worker_runs_once(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(PHOTO)
    source = f"""
import functools
from PIL import Image
from torchvision.transforms import Compose, ToTensor
from threadloader import DataLoader

def counting(function):
    @functools.wraps(function)
    def replacement(*arguments):
        print(function.__name__)
        return function(*arguments)
    return replacement
Image.open, Compose.__call__ = counting(Image.open), counting(Compose.__call__)
load = lambda paths: Compose([ToTensor()])(Image.open(paths[0]))
list(DataLoader([{str(tmp_path / "photo.jpg")!r}], num_workers=1, collate_fn=load, cache="1MB"))
"""
    assert run_script(source).split() == ["open", "__call__"]


def test_only_a_replacement_counts_and_only_while_it_is_there(monkeypatch):
    monkeypatch.setattr(Image.Image, "shape", lambda image: image.size, raising=False)
    assert v2.functional and replaced_function() is None
    with monkeypatch.context() as patch:
        patch.setattr(ImageEnhance.Color, "enhance", lambda *_: None, raising=False)
        assert replaced_function() == "PIL.ImageEnhance.Color.enhance"
        assert "PIL.ImageEnhance.Color.enhance" in DataLoader([0], num_workers=1).explain()
    assert replaced_function() is None


def test_an_automatic_augmentations_own_helper_may_be_replaced(monkeypatch, tmp_path):
    replace(monkeypatch, "torchvision.transforms.autoaugment._apply_op")
    transform = v1.Compose([v1.Resize((20, 20)), v1.RandAugment(), v1.ToTensor()])
    assert_matches_fork(lambda: datasets.ImageFolder(make_folder(tmp_path), transform))


def test_a_global_hook_that_comes_after_the_first_epoch_runs(tmp_path):
    dataset = datasets.ImageFolder(make_folder(tmp_path), recipe())
    assert_matches_fork(lambda: dataset)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda step, _, result: result * 2 if isinstance(step, v1.Normalize) else None
    ):
        assert_matches_fork(lambda: dataset)
