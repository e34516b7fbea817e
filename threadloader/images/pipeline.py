"""A transform as stages. Each is one of the user's steps: native where it can be, else as written.

A native stage takes a DeferredImage and returns another, so a run of them costs one call of the
kernel. A conversion only gives the image its lookup table, and the tensor is made when the
pipeline ends or a step that runs as written needs it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from PIL import Image

from ..transforms import augmentation
from ..transforms.augmentation import Augmentation, RandomErasing
from ..transforms.base import Step, Transform
from ..transforms.branching import Branching
from ..transforms.geometry import Geometry
from ..transforms.operations import Crop, Flip, InterpolationMode, Padding, Resample, levels_of
from . import effects as deferred
from . import pending
from .image import DeferredImage
from .lookup import LookupTable
from .probes import kernel_equals_pillow
from .program import MAX_ARGUMENT, Opcode, Size, decode
from .recognise import NotNative, as_drawer, as_geometry, flatten, is_conversion, is_v2, known_name
from .replaced import replaced_function

_NAMES = {Crop: "crop", Padding: "pad", Resample: "resize", Flip: "transpose"}


def name_of(step: Step) -> str:
    return getattr(step, "__name__", type(step).__name__)


def to_pil_or_tensor(value: Any) -> Any:
    """Turns a deferred image into the PIL image or tensor that the user's code expects."""
    if type(value) is not DeferredImage:
        return value
    return pending.to_pil(value) if value.table is None else value.table.render(value)


@dataclass(frozen=True, eq=False)
class Stage:
    step: Step
    mode: str  # of the images that it takes natively
    table: LookupTable | None  # what they have been converted with

    def __call__(self, value: Any, step: Step) -> Any:
        """Applies the stage to an image that it can take, and `step` to any other value.

        `step` is this stage's own, or one with equal settings.
        """
        if type(value) is DeferredImage:
            if value.mode == self.mode and value.table is self.table:
                return self.apply(value)
        elif self.table is None and isinstance(value, Image.Image) and value.mode == self.mode:
            pixels = None if "transparency" in value.info else pending.pixels_of(value)
            if pixels and pixels.mode == self.mode:
                image = pixels.copy()
                image.info, image.table = value.info, None
                result = self.apply(image)
                return value if result is image else result
        return step(to_pil_or_tensor(value))

    def apply(self, image: DeferredImage) -> Any:
        """Draws as the step would, and applies it. Returns `image` if the step would."""
        raise NotImplementedError

    @property
    def table_after(self) -> LookupTable | None:
        return self.table

    def size_after(self, size: Size | None) -> Size | None:
        """The size of every result, given that of every input. None where sizes vary."""
        return size

    def describe(self) -> str:
        return name_of(self.step)


@dataclass(frozen=True, eq=False)
class AsWritten(Stage):
    reason: str

    def __call__(self, value: Any, step: Step) -> Any:
        return step(to_pil_or_tensor(value))

    def describe(self) -> str:
        return f"{name_of(self.step)} ({self.reason})"


@dataclass(frozen=True, eq=False)
class Convert(Stage):
    result: LookupTable | None

    def apply(self, image: DeferredImage) -> DeferredImage:
        if self.result is None:
            return image
        image = image.copy()
        image.table = self.result
        return image

    @property
    def table_after(self) -> LookupTable | None:
        return self.result


@dataclass(frozen=True, eq=False)
class Move(Stage):
    drawer: Geometry

    def apply(self, image: DeferredImage) -> DeferredImage:
        for operation in self.drawer._draw(*image.size):
            kind, size = type(operation), operation.size_after(image.size)
            if min(size) < 1:
                name = image.options.name_of(0)
                raise ValueError(f"cannot transform {name}: its size would be {size}")
            if kind is not Resample or size != image.size:
                image = image.then(_NAMES[kind], operation.encode(self.table is not None), size)
            if kind is Padding:  # which torchvision builds afresh
                image.info = None
        return image

    def size_after(self, size: Size | None) -> Size | None:
        return self.drawer._size_after(size)

    def program(self) -> list[bytes]:
        """The instructions that leave the drawing to the kernel."""
        return self.drawer._program(self.table is not None)


@dataclass(frozen=True, eq=False)
class Augment(Stage):
    drawer: Augmentation

    def apply(self, image: DeferredImage) -> DeferredImage:
        for effect in self.drawer._draw(image.size, 3):
            image = deferred.apply(effect, image)
        return image

    def size_after(self, size: Size | None) -> Size | None:
        return None if getattr(self.drawer, "expand", False) else size


@dataclass(frozen=True, eq=False)
class Erase(Stage):
    """RandomErasing on scaled values, which no lookup table can give."""

    drawer: RandomErasing

    def apply(self, image: DeferredImage) -> torch.Tensor:
        tensor = to_pil_or_tensor(image)
        self.erase_in_place(tensor)
        return tensor

    def erase_in_place(self, image: torch.Tensor) -> None:
        channels, height, width = image.shape
        for effect in self.drawer._draw((width, height), channels):
            image[:, effect.rows, effect.columns] = effect.values  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class Branch(Stage):
    """RandomApply or RandomChoice."""

    drawer: Branching
    branches: list[list[Stage]]

    def __call__(self, value: Any, step: Step) -> Any:
        return run(self.branches[self.drawer._draw()], value)

    def size_after(self, size: Size | None) -> Size | None:
        sizes = {size_after(branch, size) for branch in self.branches}
        return sizes.pop() if len(sizes) == 1 else None

    def describe(self) -> str:
        return f"{name_of(self.step)} [{' | '.join(map(describe, filter(None, self.branches)))}]"


def run(stages: Iterable[Stage], value: Any) -> Any:
    """Applies the stages. The result may still be deferred: see `to_pil_or_tensor`."""
    for stage in stages:
        value = stage(value, stage.step)
    return value


def size_after(stages: Iterable[Stage], size: Size | None) -> Size | None:
    for stage in stages:
        size = stage.size_after(size)
    return size


def is_geometry_or_conversion(stage: Stage) -> bool:
    return isinstance(stage, Move | Convert)


def describe(stages: Iterable[Stage]) -> str:
    parts = []
    for are_joined, neighbours in groupby(stages, is_geometry_or_conversion):
        if are_joined:
            parts.append(f"native: {', '.join(stage.describe() for stage in neighbours)}")
            continue
        for stage in neighbours:
            parts.append(
                f"{'as written' if type(stage) is AsWritten else 'native'}: {stage.describe()}"
            )
    return "; ".join(parts)


def make_stages(
    transforms: Sequence[Step],
    mode: str = "RGB",
    table: LookupTable | None = None,
    exact: bool = False,
) -> list[Stage]:
    """Makes a stage of each step, with its present settings. See `make_stage`."""
    stages: list[Stage] = []
    obstacle = None
    for step in (step for transform in transforms for step in flatten(transform)):
        try:
            if obstacle:
                raise NotNative(obstacle)
            stage = make_stage(step, mode, table, exact)
        except NotNative as reason:
            stage = AsWritten(step, mode, table, str(reason))
        match stage:
            case AsWritten() if table and not obstacle:
                obstacle = "it follows a step that ran as written on a tensor"
            case Erase():
                obstacle = "it follows the erasing of a scaled tensor; put it before that"
            case Augment(drawer=augmentation.Grayscale(num_output_channels=1)):
                obstacle = "it follows a step that leaves one channel"
        stages.append(stage)
        table = stage.table_after
    return stages


def make_stage(step: Step, mode: str, table: LookupTable | None, exact: bool) -> Stage:
    """The native stage for one step, on images of `mode` that have been through `table`.

    Raises NotNative, with the reason, if there is none. With `exact` there is none where the result
    would only be within the documented tolerance.
    """
    if replaced := replaced_function():
        raise NotNative(f"the program has replaced {replaced}")
    if is_conversion(step):
        return Convert(step, mode, table, LookupTable.after(step, table, mode, keeps_layout=exact))
    if exact and known_name(step):
        if table or known_name(step) in ("GaussianBlur", "RandomErasing", "RandomChoice"):
            raise NotNative("torchvision's own code gives the exact result")
        if not kernel_equals_pillow():
            raise NotNative("this Pillow rounds otherwise than the kernel")
    if geometry := as_geometry(step):
        _require_kernel_settings(geometry, mode)
        if table:
            _require_same_result_on_levels(step, geometry, table)
        return Move(step, mode, table, geometry)
    drawer = as_drawer(step)
    if drawer is None:
        raise NotNative("no stage does that" if known_name(step) else "it is not a known transform")
    if mode != "RGB":
        raise NotNative("augmentations are native only on RGB images")
    if table and not table.is_identity():
        if isinstance(drawer, RandomErasing):
            return Erase(step, mode, table, drawer)
        raise NotNative("it works on values that are already scaled; put it before them")
    if isinstance(drawer, Branching):
        return Branch(step, mode, table, drawer, _make_branches(drawer, table, exact))
    _require_effect_settings(step, drawer, on_tensor=table is not None)
    return Augment(step, mode, table, drawer)


def _make_branches(drawer: Branching, table: LookupTable | None, exact: bool) -> list[list[Stage]]:
    branches = [make_stages(transforms, "RGB", table, exact) for transforms in drawer._branches()]
    stages = [stage for branch in branches for stage in branch]
    written = [stage for stage in stages if isinstance(stage, AsWritten)]
    if written and (table or len(written) == len(stages)):
        raise NotNative(f"it holds {name_of(written[0].step)}: {written[0].reason}")
    if any(stage.table_after is not table for stage in stages):
        raise NotNative("it holds a conversion")
    return branches


def _require_levels(drawer: Transform, channels: int) -> None:
    try:
        fill = levels_of(getattr(drawer, "fill", 0), channels, float)
    except (TypeError, ValueError) as error:
        raise NotNative(str(error)) from None
    if not all(level in range(256) for level in fill):
        raise NotNative("its fill is not a level from 0 to 255")


def _require_kernel_settings(geometry: Geometry, mode: str) -> None:
    _require_levels(geometry, len(mode))
    try:
        program = [decode(instruction) for instruction in geometry._program(on_tensor=False)]
    except (TypeError, ValueError) as error:
        raise NotNative(str(error)) from None
    for code, numbers in program:
        is_whole = all(0 <= number <= MAX_ARGUMENT and number % 1 == 0 for number in numbers)
        if not is_whole and code not in (Opcode.RANDOM_AREA, Opcode.FLIP):
            raise NotNative("a size or padding is negative, fractional or huge")


def _require_same_result_on_levels(step: Step, geometry: Geometry, table: LookupTable) -> None:
    """Raises NotNative unless the step gives the same result before the conversions.

    The kernel moves pixels first and converts them last, whatever order the user wrote.
    """
    fill = geometry._fill()
    black_stays_zero = fill == 0 and not table.values[:, 0].any()
    if fill is not None and not (table.is_identity() or black_stays_zero):
        raise NotNative("it may pad values that are already scaled; put it before them")
    mode = getattr(geometry, "interpolation", InterpolationMode.NEAREST)
    if mode is InterpolationMode.NEAREST:
        return
    bilinear, bicubic = mode is InterpolationMode.BILINEAR, mode is InterpolationMode.BICUBIC
    if not (bilinear or bicubic) or not getattr(geometry, "antialias", None):
        raise NotNative("on a tensor it samples other pixels than Pillow does")
    # Only v2 clips a bicubic filter's overshoot between the passes, and only for uint8.
    if not (bilinear or is_v2(step) if table.is_identity() else bilinear and table.is_linear()):
        raise NotNative("it resizes these values otherwise than Pillow; put it before the tensor")


def _require_effect_settings(step: Step, drawer: Augmentation, on_tensor: bool) -> None:
    _require_levels(drawer, 3)
    if isinstance(drawer, RandomErasing):
        if not (on_tensor or is_v2(step) or isinstance(step, Augmentation)):
            raise NotNative("it takes only tensors")
    elif isinstance(drawer, augmentation.RandomSolarize):
        if on_tensor and drawer.threshold > 255:
            raise NotNative("its threshold is above 255")
    elif on_tensor or isinstance(drawer, augmentation.GaussianBlur):
        try:
            from . import opencv
        except ImportError as error:
            raise NotNative(f"it needs OpenCV, which cannot be imported: {error}") from None
        mode = getattr(drawer, "interpolation", InterpolationMode.NEAREST)
        if mode not in (InterpolationMode.NEAREST, InterpolationMode.BILINEAR):
            raise NotNative(f"tensors are warped with nearest or bilinear, not {mode.value}")
        if mode is InterpolationMode.BILINEAR and not opencv.samples_finely():
            raise NotNative("this OpenCV samples too coarsely; upgrade it")
        if getattr(drawer, "expand", False):
            raise NotNative("on a tensor it expands otherwise than Pillow; put it before that")
        if getattr(drawer, "num_output_channels", 3) == 1:
            raise NotNative("it leaves a tensor of one channel")
