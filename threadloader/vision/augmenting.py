"""The stages that augment a sample between two passes of the kernel, or after the last."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .effects import kinds
from .operations import InterpolationMode, Size, levels_of
from .picture import Picture, as_picture
from .stages import KernelPass, Stage, name_of
from .tone import Tone
from .transforms import augmentation
from .transforms.augmentation import Augmentation
from .transforms.base import Step
from .transforms.branching import Branching
from .translation import NotNative, is_v2

_DECODE = KernelPass(Tone(3))
# torchvision builds these results afresh, without the metadata that a later step might read.
_FORGETFUL = (kinds.Brightness, kinds.Contrast, kinds.Hue, kinds.Gray, kinds.Blur, kinds.Erase)


@dataclass(frozen=True, eq=False)
class PixelPass:
    """One augmentation, on a Picture that stands for a PIL image or for a uint8 tensor."""

    step: Step
    drawer: Augmentation
    on_tensor: bool
    apply: Callable[[kinds.Effect, np.ndarray, bool], np.ndarray]

    def __call__(self, value: Any) -> Any:
        picture = as_picture(value)
        if picture is None:
            return self.step(value)
        effects = self.drawer._draw(picture.size, 3)
        if not effects:
            return value
        if isinstance(picture.source, bytes):
            picture = _DECODE(picture)
        pixels = np.ascontiguousarray(picture.source)
        for effect in effects:
            pixels = self.apply(effect, pixels, self.on_tensor)
        result: Picture = picture.with_pixels(pixels)
        if pixels.ndim == 2:
            return result.to_pil()
        forgets = any(isinstance(effect, _FORGETFUL) for effect in effects)
        return replace(result, info={}) if forgets else result

    def __str__(self) -> str:
        return f"native: {name_of(self.step)}"


@dataclass(frozen=True, eq=False)
class ErasePass:
    """RandomErasing on the tensor that the kernel has just made."""

    step: Step
    drawer: Augmentation

    def __call__(self, value: Any) -> Any:
        # Other things arrive when the input was no RGB image, and v2 has rules for each.
        is_image = isinstance(value, torch.Tensor) and type(value).__name__ in ("Tensor", "Image")
        return self.drawer(value) if is_image and value.ndim == 3 else self.step(value)

    def erase_in_place(self, images: torch.Tensor, row: int) -> None:
        channels, height, width = images.shape[1:]
        for effect in self.drawer._draw((width, height), channels):
            assert isinstance(effect, kinds.Erase)
            images[row, :, effect.rows, effect.columns] = effect.values

    def __str__(self) -> str:
        return f"native: {name_of(self.step)}"


@dataclass(frozen=True, eq=False)
class Fork:
    """RandomApply or RandomChoice, with the stages of each of its branches."""

    step: Step
    drawer: Branching
    branches: tuple[tuple[Stage, ...], ...]

    def __call__(self, value: Any) -> Any:
        for stage in self.branches[self.drawer._draw()]:
            value = stage(value)
        return value

    def __str__(self) -> str:
        branches = ("; ".join(map(str, branch)) for branch in self.branches if branch)
        return f"native: {name_of(self.step)} [{' | '.join(branches)}]"


def size_through(stages: Iterable[Stage], size: Size | None) -> Size | None:
    """The size of every result of native stages, given that of every input. None if they vary."""
    for stage in stages:
        if isinstance(stage, KernelPass):
            size = stage.size_after(size)
        elif isinstance(stage, Fork):
            sizes = {size_through(branch, size) for branch in stage.branches}
            size = sizes.pop() if len(sizes) == 1 else None
        elif isinstance(stage, PixelPass) and getattr(stage.drawer, "expand", False):
            size = None
    return size


def pixel_pass(step: Step, drawer: Augmentation, on_tensor: bool) -> PixelPass:
    """Raises NotNative for settings under which the result would not be the step's own."""
    try:
        from .effects import pixel_warps, pixels
    except ImportError as error:
        raise NotNative(f"it needs OpenCV, which cannot be imported: {error}") from None
    try:
        fill = levels_of(getattr(drawer, "fill", 0), 3, float)
    except ValueError as error:
        raise NotNative(str(error)) from None
    if not all(level in range(256) for level in fill):
        raise NotNative("its fill is not a level from 0 to 255")
    if on_tensor:
        _require_tensor_settings(drawer, pixel_warps.samples_finely())
    elif isinstance(drawer, augmentation.RandomErasing) and not (
        is_v2(step) or isinstance(step, Augmentation)
    ):
        raise NotNative("it takes only tensors")
    return PixelPass(step, drawer, on_tensor, pixels.apply)


def _require_tensor_settings(drawer: Augmentation, samples_finely: bool) -> None:
    mode = getattr(drawer, "interpolation", InterpolationMode.NEAREST)
    if mode not in (InterpolationMode.NEAREST, InterpolationMode.BILINEAR):
        raise NotNative(f"tensors are warped with nearest or bilinear, not {mode.value}")
    if mode is InterpolationMode.BILINEAR and not samples_finely:
        raise NotNative("this OpenCV samples too coarsely; upgrade it")
    if getattr(drawer, "expand", False):
        raise NotNative("on a tensor it expands otherwise than Pillow; put it before the tensor")
    if getattr(drawer, "num_output_channels", 3) == 1:
        raise NotNative("it leaves a tensor of one channel")
    if getattr(drawer, "threshold", 0) > 255:
        raise NotNative("its threshold is above 255")
