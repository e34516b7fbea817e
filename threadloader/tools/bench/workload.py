"""The work that every loader is given: which files, in which order, through which recipe."""

import contextlib
import functools
import importlib
import importlib.util
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...engine.cores import usable_cpus
from . import BenchError
from .photos import write_photos

SIZE = 224
EVAL_RESIZE = 256
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
RECIPES = {
    "train": f"RandomResizedCrop {SIZE}, flip, normalise",
    "eval": f"Resize {EVAL_RESIZE}, CenterCrop {SIZE}, normalise",
}

# Few enough to stay in the page cache, so that no loader reads from disk on another's behalf.
MAX_FILES = 2000
GENERATED_FILES = 300

_LAYOUT = "Expected one subfolder per class, such as FOLDER/cats/1.jpg and FOLDER/dogs/1.jpg."


@dataclass(frozen=True)
class Workload:
    folder: Path
    recipe: str
    workers: int
    batch_size: int
    library: str  # Whose ImageFolder and transforms: "torchvision" or "threadloader".

    def dataset(self) -> Any:
        """The ImageFolder as a user would write it; listed only once per process."""
        dataset = _list_folder(self.folder, self.library)
        dataset.transform = self._transform()
        return dataset

    def indices(self) -> list[int]:
        """The samples that a loader goes round and round; the same in every process."""
        count = len(self.dataset())
        return random.Random(0).sample(range(count), min(count, MAX_FILES))

    def samples(self) -> list[tuple[str, int]]:
        """The path and label for each of `indices()`."""
        samples = self.dataset().samples
        return [samples[index] for index in self.indices()]

    def _transform(self) -> Any:
        transforms = importlib.import_module(f"{self.library}.transforms")
        geometry = {
            "train": [transforms.RandomResizedCrop(SIZE), transforms.RandomHorizontalFlip()],
            "eval": [transforms.Resize(EVAL_RESIZE), transforms.CenterCrop(SIZE)],
        }[self.recipe]
        to_float = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        return transforms.Compose(geometry + to_float)


def default_library() -> str:
    return "torchvision" if importlib.util.find_spec("torchvision") else "threadloader"


def default_workers() -> int:
    return min(usable_cpus(), 8)


@contextlib.contextmanager
def folder_or_generated(folder: Path | None) -> Iterator[Path]:
    if folder is not None:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="generated-photos-") as generated:
        write_photos(Path(generated), GENERATED_FILES)
        yield Path(generated)


def read_into_cache(workload: Workload) -> None:
    for path, _ in workload.samples():
        try:
            Path(path).read_bytes()
        except OSError as error:
            raise BenchError(f"cannot read {path}: {error.strerror}") from error


@functools.lru_cache(maxsize=1)
def _list_folder(folder: Path, library: str) -> Any:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise BenchError(f"{folder} {problem}.\n{_LAYOUT}")
    datasets = importlib.import_module(f"{library}.datasets")
    try:
        return datasets.ImageFolder(str(folder))
    except OSError as error:
        raise BenchError(f"cannot use {folder}: {error}\n{_LAYOUT}") from error
