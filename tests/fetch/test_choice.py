import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.datasets import folder as torchvision_folder

from tests.loaders import Samples, Shards, assert_matches_fork, run_script
from tests.pictures import eval_recipe, make_folder, train_recipe
from threadloader import DataLoader, fuse


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("images"), count=6)


class WithPaths(ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), self.samples[index][0]


class Doubled(Subset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] * 2

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def grey(path):
    return Image.open(path).convert("L").convert("RGB")


OBSTACLES = {
    "WithPaths": lambda root: WithPaths(root, train_recipe(v1)),
    "Doubled": lambda root: Doubled(ImageFolder(root, train_recipe(v1)), range(4)),
    "loader of its own": lambda root: ImageFolder(root, train_recipe(v1), loader=grey),
    "<lambda>": lambda root: ImageFolder(root, lambda image: torch.tensor(image.size)),
    "Samples": lambda root: Samples(4),
    "iterable": lambda root: Shards([2, 2]),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_is_not_known_runs_as_written_and_is_explained(folder, obstacle):
    dataset = OBSTACLES[obstacle](folder)
    route, why, faster = DataLoader(dataset).explain().splitlines()
    assert route.split() == ["route:", "python"] and obstacle in why and len(faster) > 15
    with pytest.raises(ValueError, match=f"native=True.*{obstacle}"):
        DataLoader(dataset, native=True)
    assert_matches_fork(lambda: dataset)


def test_a_patched_class_or_loader_is_not_native(folder, monkeypatch):
    loader = DataLoader(ImageFolder(folder, eval_recipe(v1)), native=True)
    for owner, name in [(ImageFolder, "__getitem__"), (torchvision_folder, "pil_loader")]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_: None)
            with pytest.raises(ValueError, match="native=True"):
                iter(loader)
    assert len(list(loader)) == 6


def test_explains_the_native_routes(folder):
    text = DataLoader(ImageFolder(folder, fuse(train_recipe(v1))), 2).explain()
    assert "images" in text and "RandomResizedCrop, RandomHorizontalFlip, ToTensor" in text
    assert "native=False" in DataLoader(TensorDataset(torch.ones(2)), native=False).explain()


def test_without_the_kernel_it_works_and_says_what_is_missing(folder):
    output = run_script(f"""
        import sys, warnings
        sys.modules["threadloader.images._kernel"] = None
        import torch, threadloader
        from threadloader import transforms as T

        recipe = T.Compose([T.RandomResizedCrop(8), T.ToTensor()])
        dataset = threadloader.datasets.ImageFolder({str(folder)!r}, recipe)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loader = threadloader.DataLoader(dataset, 3, num_workers=1)
            assert [len(images) for images, _ in [*loader, *loader]] == [3] * 4
            assert threadloader.fuse(recipe)(dataset.samples[0][0]).shape == (3, 8, 8)
        (warning,) = caught
        assert "jpeg" in loader.explain()
        print(warning.message)
    """)
    assert "C compiler" in output and "libjpeg-turbo" in output and "install" in output
