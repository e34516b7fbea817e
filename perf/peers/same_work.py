"""Evidence that a contender does the same work as torchvision: it delivers the same pictures.

Type, shape and layout are checked for every loader when its memory is measured.
"""

import dataclasses
import itertools

import torch

from threadloader.tools.bench import BenchError
from threadloader.tools.bench.loaders import Start
from threadloader.tools.bench.workload import STD, Workload

# In levels of 255. Another filter or a crop half a pixel off stays below this; a flip, swapped
# channels or a wrong crop is several times above it.
ALLOWED_ERROR = 6.0
_IMAGES = 64


def pixel_error(start: Start, workload: Workload) -> float:
    """Mean distance from torchvision's pixels on a recipe that draws nothing, in levels of 255."""
    workload = dataclasses.replace(workload, batch_size=_IMAGES)
    with start(workload) as batches:
        images, labels = next(batches)
        images = images.clone()
    dataset = workload.dataset()
    indices = itertools.islice(itertools.cycle(workload.indices()), _IMAGES)
    expected, expected_labels = torch.utils.data.default_collate([dataset[i] for i in indices])
    if not torch.equal(labels, expected_labels):
        raise BenchError("its labels differ from torchvision's")
    return ((images - expected).abs() * 255 * torch.tensor(STD).view(3, 1, 1)).mean().item()
