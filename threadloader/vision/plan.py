"""Divides a transform into stages: native where that gives the same result, else the user's own."""

from dataclasses import dataclass, replace
from typing import Any

from .augmenting import ErasePass, Fork, PixelPass, pixel_pass
from .operations import (
    KERNEL_FILTERS,
    MAX_ARGUMENT,
    MAX_INSTRUCTIONS,
    InterpolationMode,
    Opcode,
    levels_of,
)
from .picture import as_written
from .stages import AsWritten, KernelPass, Stage, name_of
from .tone import Tone
from .transforms.augmentation import Grayscale, RandomErasing
from .transforms.base import Step
from .transforms.branching import Branching
from .transforms.geometry import Geometry
from .translation import NotNative, as_drawer, as_geometry, flatten, is_tone, is_v2, known_name

# Drawing in Python can take one instruction more than the kernel's own, as can an orientation.
_MAX_PLANNED_INSTRUCTIONS = MAX_INSTRUCTIONS // 2 - 2


@dataclass(frozen=True, eq=False)
class Plan:
    stages: tuple[Stage, ...]

    @property
    def has_native_stage(self) -> bool:
        return any(not isinstance(stage, AsWritten) for stage in self.stages)

    @property
    def is_all_native(self) -> bool:
        """Whether every image stays RGB, and none of the user's code runs."""
        return all(map(_is_native, self.stages))

    def __call__(self, value: Any) -> Any:
        for stage in self.stages:
            value = stage(value)
        return as_written(value)


def _is_native(stage: Stage) -> bool:
    match stage:
        case AsWritten() | PixelPass(drawer=Grayscale(num_output_channels=1)):
            return False
        case Fork():
            return all(_is_native(inner) for branch in stage.branches for inner in branch)
    return True


def make_plan(transform: Step | None, channels: int = 3) -> Plan:
    """The plan for `transform` as it is now, applied to PIL images of 3 channels or 1."""
    return Plan(tuple(_divide([] if transform is None else [transform], Tone(channels))))


def _divide(transforms: list[Step], start: Tone) -> list[Stage]:
    """The stages for a Picture that stands for what `start` makes of a PIL image."""
    stages: list[Stage] = [KernelPass(start)] if start.makes_tensor else []
    obstacle = None
    for step in (step for transform in transforms for step in flatten(transform)):
        open_pass = stages[-1] if stages and isinstance(stages[-1], KernelPass) else None
        before = open_pass or KernelPass(Tone(start.channels))
        try:
            if obstacle:
                raise NotNative(obstacle)
            replacement = _continue(before, step)
        except NotNative as reason:
            stages.append(AsWritten(step, str(reason)))
            if before.tone.makes_tensor:
                obstacle = "it follows a step that ran as written on a tensor"
            continue
        stages[len(stages) - bool(open_pass) :] = replacement
        match stages[-1]:
            case ErasePass():
                obstacle = "it follows the erasing of a scaled tensor; put it before that"
            case PixelPass(drawer=Grayscale(num_output_channels=1)):
                obstacle = "it follows a step that leaves one channel"
    return stages


def _continue(before: KernelPass, step: Step) -> list[Stage]:
    """The stages that do the work of `before` and then that of `step`."""
    drawer, tone = as_drawer(step), before.tone
    if drawer is None:
        return [_join(before, step)]
    if tone.channels != 3:
        raise NotNative("augmentations are native only on RGB images")
    if tone.makes_tensor and not tone.is_identity():
        if isinstance(drawer, RandomErasing):
            return [before, ErasePass(step, drawer)]
        raise NotNative("it works on values that are already scaled; put it before them")
    stage: Stage
    if isinstance(drawer, Branching):
        stage = _fork(step, drawer, tone)
    else:
        stage = pixel_pass(step, drawer, tone.makes_tensor)
    # A uint8 tensor holds the very levels of the picture, so making it can wait.
    return [*_up_to_pixels(before), stage, *([KernelPass(tone)] if tone.makes_tensor else [])]


def _up_to_pixels(last: KernelPass) -> list[Stage]:
    return [replace(last, tone=Tone(last.tone.channels))] if last.steps else []


def _fork(step: Step, drawer: Branching, tone: Tone) -> Fork:
    branches = [_divide(transforms, tone) for transforms in drawer._branches()]
    written = [stage for branch in branches for stage in branch if isinstance(stage, AsWritten)]
    if written and (tone.makes_tensor or len(written) == sum(map(len, branches))):
        raise NotNative(f"it holds {name_of(written[0].step)}: {written[0].reason}")
    if tone.makes_tensor:
        for branch in branches:
            last = branch.pop()
            if not isinstance(last, KernelPass) or last.tone.steps != tone.steps:
                raise NotNative("it holds a conversion")
            branch += _up_to_pixels(last)
    return Fork(step, drawer, tuple(map(tuple, branches)))


def _join(before: KernelPass, step: Step) -> KernelPass:
    steps = (*before.steps, step)
    if is_tone(step):
        return KernelPass(before.tone.then(step), steps, before.moves)
    move = as_geometry(step)
    if move is None:
        raise NotNative(
            "the kernel lacks it" if known_name(step) else "it is not a known transform"
        )
    _require_kernel_settings(move, before.tone)
    if before.tone.makes_tensor:
        _require_same_result_on_levels(step, move, before.tone)
    joined = KernelPass(before.tone, steps, (*before.moves, (move, before.tone.makes_tensor)))
    if len(joined.program()) > _MAX_PLANNED_INSTRUCTIONS:
        raise NotNative("too many steps come before it")
    return joined


def _require_kernel_settings(move: Geometry, tone: Tone) -> None:
    mode = getattr(move, "interpolation", InterpolationMode.NEAREST)
    if mode not in KERNEL_FILTERS:
        raise NotNative(f"the kernel has nearest, bilinear and bicubic, not {mode.value}")
    try:
        fill = levels_of(getattr(move, "fill", 0), tone.channels, float)
        whole_numbers = [
            argument
            for code, *arguments in move._program(on_tensor=False)
            for argument in arguments
            if code not in (Opcode.RANDOM_AREA, Opcode.FLIP)
        ]
    except (TypeError, ValueError) as error:
        raise NotNative(str(error)) from None
    if not all(level in range(256) for level in fill):
        raise NotNative("its fill is not a level from 0 to 255")
    if not all(0 <= number <= MAX_ARGUMENT and number % 1 == 0 for number in whole_numbers):
        raise NotNative("a size or padding is negative, fractional or huge")


def _require_same_result_on_levels(step: Step, move: Geometry, tone: Tone) -> None:
    """The kernel moves pixels first and converts them last, whatever order the user wrote."""
    fill = move._fill()
    black_stays_zero = fill == 0 and not tone.values[:, 0].any()
    if fill is not None and not (tone.is_identity() or black_stays_zero):
        raise NotNative("it may pad values that are already scaled; put it before them")
    mode = getattr(move, "interpolation", InterpolationMode.NEAREST)
    if mode is InterpolationMode.NEAREST:
        return
    if mode is InterpolationMode.NEAREST_EXACT or not getattr(move, "antialias", None):
        raise NotNative("on a tensor it samples other pixels than Pillow does")
    # Only v2 clips a bicubic filter's overshoot between the passes, and only for uint8.
    bilinear = mode is InterpolationMode.BILINEAR
    if not (bilinear or is_v2(step) if tone.is_identity() else bilinear and tone.is_linear()):
        raise NotNative("it resizes these values otherwise than Pillow; put it before the tensor")
