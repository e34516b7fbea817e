"""What differs on Windows: paths, and workers that torch spawns. None of it needs fork."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import threadloader
from tests.images.rendering import needs_kernel
from tests.loaders import assert_same
from tests.pictures import assert_same_pixels, eval_recipe, make_folder
from threadloader import DataLoader

UNGUARDED = """
from threadloader import DataLoader

loader = DataLoader(range(6), 3, num_workers=2, collate_fn=lambda batch: sum(batch))
print(*loader)
"""

BESIDE_SPAWNED_WORKERS = """
import random, sys
import numpy as np, torch
from PIL import Image, ImageEnhance
from torchvision import datasets, transforms

class Photos(datasets.ImageFolder):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        image = Image.open(self.samples[index][0]).convert("RGB")
        image = self.transform(ImageEnhance.Color(image).enhance(random.random()))
        return image, self.calls, torch.utils.data.get_worker_info().id, np.random.rand()

if __name__ == "__main__":
    import threadloader

    def run(kind, **options):
        torch.manual_seed(0)
        steps = [transforms.RandomResizedCrop(32), transforms.ToTensor()]
        dataset = Photos(sys.argv[1], transforms.Compose(steps))
        loader = kind(dataset, 4, True, num_workers=2, persistent_workers=True, **options)
        return [*loader, *loader]

    theirs = run(torch.utils.data.DataLoader, multiprocessing_context="spawn")
    torch.save([run(threadloader.DataLoader), theirs], sys.argv[2])
"""


def run_file(source, folder, *arguments):
    """From a file, which a spawned process would import again."""
    (folder / "train.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": str(Path(threadloader.__file__).parents[1])}
    command = [sys.executable, folder / "train.py", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_script_needs_no_main_guard_and_nothing_that_pickles(tmp_path):
    assert run_file(UNGUARDED, tmp_path) == "3 12\n"


@pytest.mark.skipif(hasattr(os, "fork"), reason="slow, and forked workers are the oracle here")
def test_the_batches_are_those_of_spawned_workers(tmp_path):
    saved = tmp_path / "batches.pt"
    run_file(BESIDE_SPAWNED_WORKERS, tmp_path, make_folder(tmp_path / "photos"), saved)
    ours, theirs = torch.load(saved)
    assert len(ours) == 12
    assert_same(ours, theirs)


@needs_kernel
@pytest.mark.parametrize("cache", [None, "8MB"])
@pytest.mark.parametrize("parts", [["bilder-ä-写真-🐈"], ["x" * 100] * 4], ids=["unicode", "long"])
def test_the_kernel_opens_the_paths_that_python_does(tmp_path, monkeypatch, parts, cache):
    beyond_260_characters = "\\\\?\\" if sys.platform == "win32" else ""
    root = Path(f"{beyond_260_characters}{tmp_path}", *parts)
    dataset = ImageFolder(make_folder(root, 6), eval_recipe(v1))
    expected = torch.stack([image for image, _ in dataset])
    loader = DataLoader(dataset, 6, num_workers=2, native=True, cache=cache)
    list(loader)  # the first use compares the kernel with Pillow
    for module, name in [(Image, "open"), (threadloader.images.decoding, "open")]:
        monkeypatch.setattr(module, name, None, raising=False)  # so that no fallback hides a miss
    ((images, _),) = loader
    assert_same_pixels(images, expected)
