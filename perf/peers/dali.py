"""NVIDIA DALI's CPU pipeline, decoding only the crop in both recipes."""

import contextlib

import torch

from threadloader.tools.bench.workload import EVAL_RESIZE, MEAN, SIZE, STD, Workload


@contextlib.contextmanager
def start_dali(workload: Workload):
    pipeline = _build(workload)
    try:
        yield _batches(pipeline)
    finally:
        pipeline._shutdown()  # Otherwise it prefetches into the next loader's turn.


def _build(workload: Workload):
    from nvidia.dali import fn, math, pipeline_def, types

    paths, labels = map(list, zip(*workload.samples(), strict=True))

    # The dynamic executor hands its output to torch without a copy.
    @pipeline_def(
        batch_size=workload.batch_size,
        num_threads=workload.workers,
        device_id=None,
        exec_dynamic=True,
    )
    def recipe():
        files, targets = fn.readers.file(files=paths, labels=labels)
        decoding = {"device": "cpu", "output_type": types.RGB, "adjust_orientation": False}
        if workload.recipe == "train":
            images = fn.decoders.image_random_crop(
                files, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3], **decoding
            )
            mirror = fn.random.coin_flip()
        else:
            shape = fn.peek_image_shape(files, dtype=types.FLOAT, adjust_orientation=False)
            side = math.floor(math.min(shape[0], shape[1]) * (SIZE / EVAL_RESIZE) + 0.5)
            images = fn.decoders.image_crop(files, crop_h=side, crop_w=side, **decoding)
            mirror = 0
        images = fn.resize(images, size=[SIZE, SIZE], interp_type=types.INTERP_LINEAR)
        images = fn.crop_mirror_normalize(
            images,
            mirror=mirror,
            mean=[255 * mean for mean in MEAN],
            std=[255 * std for std in STD],
            dtype=types.FLOAT,
            output_layout="CHW",
        )
        return images, targets

    pipeline = recipe()
    pipeline.build()
    return pipeline


def _batches(pipeline):
    while True:
        images, labels = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
        yield images, labels.flatten().long()
