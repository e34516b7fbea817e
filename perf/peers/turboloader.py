"""TurboLoader at its fastest settings, fed from a tar or from its own file of decoded pixels.

It has no centre crop, and its only fixed recipe squashes the whole photo to a square. Its other
cache, `cache_decoded`, is slower and repeats the first epoch's crops.
"""

import contextlib
import functools
import itertools
import tarfile
import tempfile

import torch

from threadloader.tools.bench.workload import EVAL_RESIZE, SIZE, Workload


@contextlib.contextmanager
def start_turboloader(workload: Workload, cached: bool = False):
    import turboloader

    archive, labels = _archive(workload)
    is_training = workload.recipe == "train"
    loader = turboloader.DataLoader(
        _decoded(archive, EVAL_RESIZE if is_training else SIZE) if cached else archive,
        batch_size=workload.batch_size,
        num_workers=workload.workers,
        image_size=SIZE,
        output_format="pytorch",
        transform=turboloader.ImageNetNormalize(),
        train_aug=is_training,
        # It recycles its batches only so, which for decoded pixels needs CUDA.
        pin_memory=not cached,
    )
    with loader, contextlib.closing(_batches(loader, labels)) as batches:
        yield batches


def _batches(loader, labels: torch.Tensor):
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        for images, details in loader:
            yield torch.as_tensor(images), labels[details["indices"]]


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="turboloader-")


@functools.cache
def _archive(workload: Workload) -> tuple[str, torch.Tensor]:
    """The photos, with the first ones again to fill the last batch, and their labels."""
    samples = workload.samples()
    count = len(samples) + -len(samples) % workload.batch_size
    paths, labels = zip(*itertools.islice(itertools.cycle(samples), count), strict=True)
    name = f"{_scratch().name}/{count}.tar"
    with tarfile.open(name, "w", format=tarfile.USTAR_FORMAT, dereference=True) as archive:
        for number, path in enumerate(paths):
            archive.add(path, f"{number:08}.jpg")
    return name, torch.tensor(labels)


@functools.cache
def _decoded(archive: str, side: int) -> str:
    """Training crops are then taken from these squashed squares, and not from the photos."""
    import turboloader

    turboloader.preprocess_to_tbl(archive, name := f"{archive}.{side}.tbl", side)
    return name
