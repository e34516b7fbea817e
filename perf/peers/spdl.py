"""Meta's SPDL: its thread pipeline around torchvision's decoder and uint8 resize.

SPDL leaves the decoder to the user. Its own, on FFmpeg, sets up a filter graph for every photo
and takes about 1.5 times as long.
"""

import contextlib
import functools
import itertools

import torch

from perf.peers.tensor_decoding import crop_steps, decode
from threadloader.tools.bench.workload import MEAN, SIZE, STD, Workload

_SCALE = 1 / (255 * torch.tensor(STD).view(3, 1, 1))
_SHIFT = -(torch.tensor(MEAN) / torch.tensor(STD)).view(3, 1, 1)


@contextlib.contextmanager
def start_spdl(workload: Workload):
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)  # As in torch's own workers.
    # A task per batch, not per image, keeps the event loop off the cores that do the work.
    load = functools.partial(_load_batch, crop=crop_steps(workload.recipe))
    pipeline = (
        PipelineBuilder()
        .add_source(itertools.cycle(workload.samples()))
        .aggregate(workload.batch_size)
        .pipe(load, concurrency=workload.workers, output_order="input")
        .add_sink(2)
        .build(num_threads=workload.workers, max_failures=0)
    )
    with pipeline.auto_stop():
        yield pipeline.get_iterator()


def _load_batch(samples, crop):
    images = torch.empty(len(samples), 3, SIZE, SIZE)
    for image, (path, _) in zip(images, samples, strict=True):
        image.copy_(crop(decode(path))).mul_(_SCALE).add_(_SHIFT)  # While it is still in cache.
    return images, torch.tensor([label for _, label in samples])
