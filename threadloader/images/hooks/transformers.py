"""A shortcut for the base class of transformers' image processors.

One that only resizes, crops, rescales and normalises is one call of the kernel for each image.
"""

import copy
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from .. import pending, probes
from ..image import DeferredImage
from ..local import STEPS, deferring, local, reporting
from ..lookup import LookupTable, ramp
from ..program import COARSE_WEIGHTS, Opcode, encode, pillow_rounding
from .diverting import shortcuts

_BACKENDS = "transformers.image_processing_backends"
_METHODS = (
    *("_preprocess_image_like_inputs", "_prepare_image_like_inputs", "_prepare_images_structure"),
    *("fetch_images", "process_image", "convert_to_rgb", "_preprocess", "resize", "center_crop"),
    *("_standardize_kwargs", "_merge_and_standardize_kwargs"),
    *("rescale", "normalize", "rescale_and_normalize", "_fuse_mean_std_and_rescale_factor"),
)
_ENTRANCES = ("__init__", "__call__", "preprocess", "__dict__", "__weakref__")
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
_TRIAL_SIZES = ((301, 263), (97, 150))
_MOST_RECIPES, _MOST_SIDE = 16, 1 << 14


class _Recipe(NamedTuple):
    """What a processor does with some settings."""

    size: Any  # its SizeDict, or None
    how: tuple[int, int]  # the filter and the rounding of the resize
    crop: tuple[int, int] | None
    table: LookupTable
    tensor_type: Any
    gives_arrays: bool

    def program_for(self, width: int, height: int) -> tuple[bytes, tuple[int, int]] | None:
        """None where the processor would pad, or fail."""
        program, size = b"", self._resized(width, height) if self.size else (width, height)
        if min(size) < 2 or max(size) > _MOST_SIDE:
            return None
        if size != (width, height):
            program = encode(Opcode.RESIZE, *size, *self.how)
        if self.crop:
            left, top = (size[0] - self.crop[0]) // 2, (size[1] - self.crop[1]) // 2
            if min(left, top) < 0:
                return None
            program, size = program + encode(Opcode.CROP, left, top, *self.crop), self.crop
        return program, size

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        size, helpers, short = self.size, sys.modules[_BACKENDS], self.size.shortest_edge
        if short and size.longest_edge:
            fit = helpers.get_size_with_aspect_ratio((height, width), short, size.longest_edge)
        elif short:
            long = int(short * max(width, height) / min(width, height))
            fit = (long, short) if width <= height else (short, long)
        elif size.max_height and size.max_width:
            limits = size.max_height, size.max_width
            fit = helpers.get_image_size_for_max_height_width((height, width), *limits)
        else:
            fit = size.height, size.width
        return fit[1], fit[0]

    def run(self, images: list[DeferredImage]) -> Any:
        programs = [self.program_for(*image.size) for image in images]
        if None in programs:
            return None
        images = [image.then(*each) for image, each in zip(images, programs, strict=True)]  # type: ignore[misc]
        batch = sys.modules[_BACKENDS].BatchFeature
        if self.tensor_type == "pt" and len({image.size for image in images}) == 1:
            return batch({"pixel_values": self.table.render_stack(images)})
        tensors = map(self.table.render, images)
        values = [each.numpy() if self.gives_arrays else each for each in tensors]
        return batch({"pixel_values": values}, tensor_type=self.tensor_type)


_recipes: list[tuple[tuple[Any, ...], _Recipe | None]] = []  # with the settings of each


def _preprocess(processor: Any, images: Any = None, *more: Any, **options: Any) -> Any:
    files = images if type(images) in (list, tuple) else [images]
    if more or not files or not all(map(_is_rgb, files)):
        return None
    if (recipe := _recipe_for(processor, options)) is None:
        return None
    pixels = [*map(pending.pixels_of, files)]  # which loads them, as the processor would
    if any(each is None for each in pixels):
        return None
    local.report[STEPS, f"native: {type(processor).__name__}"] += 1
    return recipe.run(pixels)  # type: ignore[arg-type]


def _is_rgb(image: Any) -> bool:
    return pending.is_pillows(image) and image.mode == "RGB" and not _is_odd(image)


def _is_odd(image: Any) -> bool:
    """With one row or column, torch may take a tensor for one of another layout."""
    return pending.has_transparency(image) or min(image.size) < 2


def _recipe_for(processor: Any, options: dict[str, Any]) -> _Recipe | None:
    kind = type(processor)
    methods, names = [getattr(kind, name, None) for name in _METHODS], vars(processor).copy()
    for name in ("size", "crop_size"):
        if type(names.get(name)).__name__ == "SizeDict":  # whose own comparison is slow
            names[name] = [vars(names[name])]
    settings = kind, methods, names, options, torch.get_default_dtype()
    try:
        for known, recipe in _recipes:
            if known == settings:
                return recipe
        known = (*settings[:2], *copy.deepcopy(settings[2:]))
        if known != settings:  # it holds an object that only equals itself
            return None
    except Exception:  # an array among them has no one answer
        return None
    try:
        with deferring(False), reporting():
            recipe = _make_recipe(processor, options) if _is_plain(processor) else None
    except Exception:  # the processor raises it again, if the settings are at fault
        recipe = None
    _recipes[:] = [(known, recipe), *_recipes[: _MOST_RECIPES - 1]]
    return recipe


def _is_plain(processor: Any) -> bool:
    """Whether it does all its work in the methods of one of the two base classes."""
    kind, module = type(processor), sys.modules[_BACKENDS]
    bases = (
        each for each in (module.TorchvisionBackend, module.PilBackend) if each in kind.__mro__
    )
    base = next(bases, None)
    own = (each for each in kind.__mro__ if not each.__module__.startswith("transformers"))
    # The user's method or property could give other settings for each call.
    added = [item for each in own if each is not object for item in vars(each).items()]
    if any(hasattr(value, "__get__") and name not in _ENTRANCES for name, value in added):
        return False
    return vars(processor).keys().isdisjoint(_METHODS) and all(
        (method := getattr(kind, name, None)) is getattr(base, name, None)
        and getattr(method, "__module__", "transformers").startswith("transformers")
        for name in _METHODS
    )


def _make_recipe(processor: Any, options: dict[str, Any]) -> _Recipe | None:
    def as_written(images: Any, **changes: Any) -> Any:
        return sys.modules[_BACKENDS].BaseImageProcessor.preprocess(
            processor, images, **options | changes
        )

    given = processor._merge_and_standardize_kwargs(**options)
    crop = given["crop_size"] if given["do_center_crop"] else None
    size = copy.copy(given["size"]) if given["do_resize"] else None
    if given["do_pad"] or given.get("device") or (size and given["resample"] not in _FILTERS):
        return None
    (levels,) = as_written(ramp("RGB"), do_resize=False, do_center_crop=False)["pixel_values"]
    gives_arrays = processor.backend == "pil"
    recipe = _Recipe(
        size,
        (given["resample"], pillow_rounding() if gives_arrays else COARSE_WEIGHTS),
        crop and (crop.width, crop.height),
        LookupTable(torch.as_tensor(levels), "RGB"),
        given["return_tensors"],
        gives_arrays,
    )
    if not recipe.table.values.is_floating_point():  # such a result may be a view of any layout
        return None
    side = max(recipe.crop or [0]) if size is None else 0
    for width, height in _TRIAL_SIZES:
        image = probes.noise("RGB", width + side, height + side)
        ours = recipe.run([DeferredImage.copy_of(image)])
        if ours is None or _digest(ours) != _digest(as_written(image)):
            return None
    return recipe


def _digest(batch: Any) -> Any:
    ((name, values),) = batch.items()
    first = np.asarray(values[0])
    return type(batch), name, type(values), type(values[0]), first.strides, first.tobytes()


shortcuts(
    _BACKENDS,
    {"BaseImageProcessor.preprocess": _preprocess},
    "Resizing, cropping, rescaling and normalising are one call of the kernel. Each set of "
    "settings is first tried against the processor itself.",
    needs=[
        *("TorchvisionBackend", "PilBackend", "BatchFeature", "get_size_with_aspect_ratio"),
        *("get_image_size_for_max_height_width", "PilBackend._merge_and_standardize_kwargs"),
    ],
)
