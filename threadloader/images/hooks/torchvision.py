"""Shortcuts for the functions of torchvision's that would ask a pending image for its pixels."""

import sys
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...isolation.current import current
from ...transforms.effects import kinds
from .. import compose, probes
from ..decoding import to_rgb_as_torchvision
from ..draws import KernelDraws
from ..local import deferring, local
from ..lookup import LookupTable, ramp
from ..pending import derive, pixels_of
from ..program import decode
from ..recognise import is_conversion
from ..replaced import is_replacement
from .diverting import NONE, shortcuts
from .files import open_at_once

_FLOAT32 = np.dtype(np.float32)
_ANNOTATIONS = ("BoundingBoxes", "KeyPoints", "Mask")


def _module(name: str) -> Any:
    return sys.modules[f"torchvision.transforms.{name}"]


def run_compose(chain: Any, img: Any = None, *more: Any, **others: Any) -> Any:
    if more or others or not isinstance(img, Image.Image):
        return None
    result = compose.run(chain.transforms, img)
    return NONE if result is None else result


def _compose_v2(chain: Any, *inputs: Any, **others: Any) -> Any:
    if others or not inputs or not chain.transforms:
        return None
    if len(inputs) == 1 and isinstance(inputs[0], Image.Image):
        return run_compose(chain, *inputs)
    spreads = len(inputs) > 1
    sample = inputs if spreads else inputs[0]
    for converts, neighbours in groupby(chain.transforms, _converts_a_copy):
        run = _convert_in_one_pass if converts else _run
        sample = run(neighbours, sample, spreads)
    return _result(sample)


def _result(value: Any) -> Any:
    return NONE if value is None else value


def _converts_a_copy(step: Any) -> bool:
    return is_conversion(step) and not getattr(step, "inplace", False)


def _run(steps: Any, sample: Any, spreads: bool) -> Any:
    for step in steps:
        sample = step(*sample) if spreads else step(sample)
    return sample


def _convert_in_one_pass(neighbours: Any, sample: Any, spreads: bool) -> Any:
    """Runs conversions such as ToTensor and Normalize as one table lookup for each image."""
    steps, (leaves, layout) = list(neighbours), tree_flatten(sample)
    images = {
        place: pixels
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, Image.Image) and (pixels := pixels_of(leaf))
    }
    if not images:
        return _run(steps, sample, spreads)
    # What v2 makes of an image depends on the sample's other images and plain tensors, so its table
    # comes from a ramp of all levels in its place. An image without such company reuses a table.
    unwraps = any(type(step).__name__ == "ToPureTensor" for step in steps[:-1])
    is_alone = sum(map(_may_be_an_image, leaves)) == 1 and not unwraps
    stand_ins = {at: None if is_alone else ramp(image.mode) for at, image in images.items()}
    rest = tree_unflatten([stand_ins.get(at, leaf) for at, leaf in enumerate(leaves)], layout)
    try:
        with deferring(False):
            results, layout = tree_flatten(_run(steps, rest, spreads))
        for at, image in images.items():
            if is_alone and (plan := compose.plan_for(steps, image.mode)).count == len(steps):
                results[at] = plan.table.render(image) if plan.table else None
            elif is_alone:
                return _run(steps, sample, spreads)
            else:
                results[at] = LookupTable(results[at], image.mode).render(image)
    except Exception:  # they make no tensor, or fail, which they may do again on the real images
        return _run(steps, sample, spreads)
    if not all(isinstance(results[at], torch.Tensor) for at in images):
        return _run(steps, sample, spreads)  # which keeps the very image, with its class and info
    return tree_unflatten(results, layout)


def _may_be_an_image(leaf: Any) -> bool:
    kind = type(leaf)
    is_annotation = kind.__name__ in _ANNOTATIONS and kind.__module__.startswith("torchvision.")
    return isinstance(leaf, Image.Image | torch.Tensor | np.ndarray) and not is_annotation


def _crop_parameters(step: Any, flat_inputs: Any = None, **others: Any) -> dict[str, int] | None:
    """The draws of v2's RandomResizedCrop for a sample, in fewer calls to torch."""
    plan = compose.plan_for([step], "RGB")
    if others or not plan.count:
        return None
    size, draws = _module("v2").query_size(flat_inputs)[::-1], KernelDraws(current.streams)
    try:
        program = draws.program(plan.stages[0], size)[0]
    except ValueError:  # an empty or huge image
        return None
    draws.finish()
    left, top, width, height = map(int, decode(program)[1][:4])
    return {"top": top, "left": left, "height": height, "width": width}


def _to_tensor(pic: Any = None, **others: Any) -> torch.Tensor | None:
    pixels = pixels_of(pic) if isinstance(pic, Image.Image) and not others else None
    if not pixels:
        return None
    return _to_tensor_table(pixels.mode, torch.get_default_dtype()).render(pixels)


@cache
def _to_tensor_table(mode: str, dtype: torch.dtype) -> Any:
    return LookupTable.after(_module("functional").to_tensor, None, mode)


def _normalize(
    tensor: Any = None, mean: Any = None, std: Any = None, inplace: Any = False, **others: Any
) -> torch.Tensor | None:
    """Normalises as torchvision does, without its copy and into recycled memory."""
    if others or inplace or type(tensor) is not torch.Tensor or tensor.dtype != torch.float32:
        return None
    if tensor.ndim != 3 or tensor.requires_grad or not tensor.is_cpu or tensor.is_sparse:
        return None
    if torch._C._are_functorch_transforms_active():  # vmap and grad allow no `out`
        return None
    channels, height, width = tensor.shape
    if tensor.stride() != (height * width, width, 1):
        return None
    for values in (mean, std):
        if type(values) not in (list, tuple) or list(map(type, values)) != [float] * channels:
            return None
    if not (operands := _operands(*mean, *std)):
        return None
    out = torch.from_numpy(local.empty((channels, height, width), _FLOAT32))
    return torch.sub(tensor, operands[0], out=out).div_(operands[1])


@lru_cache(maxsize=16)
def _operands(*values: float) -> tuple[torch.Tensor, torch.Tensor] | None:
    mean, std = torch.tensor(values, dtype=torch.float32, device="cpu").view(2, -1, 1, 1)
    return (mean, std) if std.all() else None


def _adjust_hue(img: Any = None, hue_factor: Any = None, **others: Any) -> Image.Image | None:
    is_plain = not others and type(hue_factor) is float and -0.5 <= hue_factor <= 0.5
    pixels = pixels_of(img) if is_plain and _is_rgb(img) and probes.is_exact("hue") else None
    return derive(None, pixels.turn_hue(kinds.Hue(hue_factor).steps)) if pixels else None


def _to_grayscale(img: Any = None, num_output_channels: Any = None, **others: Any) -> Any:
    is_plain = not others and type(num_output_channels) is int and num_output_channels == 3
    pixels = pixels_of(img) if is_plain and _is_rgb(img) and probes.is_exact("grey") else None
    return derive(None, pixels.convert("L").convert("RGB")) if pixels else None


def _is_rgb(image: Any) -> bool:
    return isinstance(image, Image.Image) and image.mode == "RGB"


def _pil_loader(path: Any = None, **others: Any) -> Image.Image | None:
    """The default loader of torchvision's folders."""
    if others or is_replacement(Image.open):
        return None
    if type(path) is str and (image := open_at_once(path)):
        return image.convert("RGB")
    if type(path) is str and local.cache and (image := local.cache.open(path, Image.open)):
        return to_rgb_as_torchvision(image)
    with open(path, "rb") as file:
        return to_rgb_as_torchvision(Image.open(file))


_PLANS = "Known steps run as a plan, which the kernel draws for and renders."

shortcuts("threadloader.transforms", {"Compose.__call__": run_compose}, _PLANS)
shortcuts("torchvision.transforms", {"Compose.__call__": run_compose}, _PLANS)
shortcuts("torchvision.transforms.v2", {"Compose.forward": _compose_v2}, _PLANS)
shortcuts(
    "torchvision.transforms.v2",
    {"RandomResizedCrop.make_params": _crop_parameters},
    "The kernel makes its draws, since each call to torch hands the GIL over.",
)
shortcuts(
    "torchvision.transforms",
    {"functional.to_tensor": _to_tensor, "_functional_tensor.normalize": _normalize},
    "They write straight into the batch, or into recycled memory.",
    needs=["torch._C._are_functorch_transforms_active"],
)
shortcuts(
    "torchvision.transforms",
    {"_functional_pil.adjust_hue": _adjust_hue, "_functional_pil.to_grayscale": _to_grayscale},
    "They add to a deferred image's operations.",
)
shortcuts(
    "torchvision.datasets.folder",
    {"pil_loader": _pil_loader},
    "It opens a file in one call, or from the cache, and warns of a 16-bit one that Pillow clips.",
)
