"""Makes a plan from steps, as far as they are known and the kernel can stand in for them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..transforms import augmentation
from ..transforms.augmentation import Augmentation, RandomErasing
from ..transforms.base import Step, Transform
from ..transforms.branching import Branching, RandomApply
from ..transforms.draws import limit_of
from ..transforms.geometry import Geometry
from ..transforms.operations import InterpolationMode, Size, levels_of
from . import effects, instructions, kernel, timm
from .draws import KernelDraws, flavour
from .image import DeferredImage
from .local import deferring
from .lookup import LookupTable
from .plan import Instructions, Plan, Stage
from .probes import OPERATIONS, is_exact
from .program import INSTRUCTION_BYTES, MAX_INSTRUCTIONS, Opcode, opcodes_in
from .recognise import (
    TIMM_CROP,
    NotNative,
    as_drawer,
    as_geometry,
    flatten,
    is_conversion,
    is_v2,
    known_name,
)
from .replaced import replaced_function

_DRAWING = {Opcode.RANDOM_CROP, Opcode.RANDOM_AREA, Opcode.JITTER, Opcode.CHANCE, Opcode.PICK}
_INEXACT = "only torchvision's own code gives its exact result"
_AFTER_TENSOR = "it follows a step that ran as written on a tensor"


class Fidelity(IntEnum):
    """How closely a plan's results must follow torchvision's."""

    TOLERANT = 0  # within the documented tolerances, for `fuse`
    VALUES = 1  # the very values, for tensors that are only stacked
    STRIDES = 2  # also their layout, which later steps may depend on


def name_of(step: Step) -> str:
    return getattr(step, "__name__", type(step).__name__)


def make_plan(steps: Sequence[Step], mode: str, size: Size | None, fidelity: Fidelity) -> Plan:
    """Plans the leading steps, for images of this mode, and of this size if that is given."""
    plan = Plan(mode, size)
    with deferring(False):
        for step in steps:
            try:
                plan = replace(_after(plan, [step], fidelity), count=plan.count + 1)
            except NotNative as reason:
                return replace(plan, obstacle=f"{name_of(step)} ({reason})", chooser=reason.chooser)
    return plan


class Run(NamedTuple):
    """A plan for images of `mode`, with its steps and the one that is its obstacle."""

    plan: Plan
    mode: str
    steps: Sequence[Step]


def split(steps: Sequence[Step], mode: str, plan_for: Callable[..., Plan]) -> list[Run]:
    """Divides steps into runs, supposing that one that runs as written keeps a PIL image's mode."""
    runs, on_tensor = [], False
    while steps:
        if on_tensor:
            plan = Plan(mode, None, obstacle=f"{name_of(steps[0])} ({_AFTER_TENSOR})")
        else:
            plan = plan_for(steps, mode)
        runs.append(Run(plan, mode, steps[: plan.count + 1]))
        steps, mode, on_tensor = steps[plan.count + 1 :], plan.mode, on_tensor or bool(plan.table)
    return runs


def describe(runs: Sequence[Run]) -> str:
    return "; ".join(run.plan.text for run in runs)


def _after(plan: Plan, steps: Sequence[Step], fidelity: Fidelity, is_held: bool = False) -> Plan:
    if obstacle := kernel.MISSING or replaced_function():
        raise NotNative(kernel.MISSING or f"the program has replaced {obstacle}")
    for outer in steps:
        for step in flatten(outer):
            try:
                plan = replace(_after_one(plan, step, fidelity), names=(*plan.names, name_of(step)))
            except NotNative as reason:
                if step is outer and not is_held:
                    raise
                raise NotNative(f"it holds {name_of(step)}: {reason}") from None
    return plan


def _after_one(plan: Plan, step: Any, fidelity: Fidelity) -> Plan:
    if not (name := known_name(step)):
        raise NotNative("it is not a known transform")
    if plan.eraser and name != "ToPureTensor":
        raise NotNative("it follows the erasing of a tensor; put it before that")
    if is_conversion(step):
        return replace(plan, table=LookupTable.after(step, plan.table, plan.mode))
    if torch.get_default_dtype() != torch.float32 or flavour() is None:
        raise NotNative("torch draws otherwise than the kernel here")
    if name == TIMM_CROP and not plan.table:
        _require_pillows_pixels(fidelity, "resize")
        return _with_stage(plan, *timm.crop_stage(step))
    if geometry := as_geometry(step):
        return _after_geometry(plan, step, geometry, fidelity)
    if (drawer := as_drawer(step)) is None:
        raise NotNative("no stage does that")
    is_scaled = plan.table and not plan.table.is_identity()
    if isinstance(drawer, RandomErasing) and np.size(drawer.value) not in (1, len(plan.mode)):
        raise NotNative("its value does not suit the image's channels")
    if isinstance(drawer, RandomErasing) and plan.table and (fidelity or is_scaled):
        return replace(plan, eraser=drawer)
    if isinstance(drawer, Branching):
        return _after_branching(plan, drawer, fidelity)
    if is_scaled:
        raise NotNative("it works on values that are already scaled; put it before them")
    return _after_augmentation(plan, step, drawer, fidelity)


def _with_stage(plan: Plan, stage: Stage | bytes, size: Size | None) -> Plan:
    if not isinstance(stage, bytes):
        return replace(plan, stages=(*plan.stages, stage), size=size)
    if not _fits(stage):
        raise NotNative("it has too many operations")
    stages, last = plan.stages, plan.stages[-1] if plan.stages else None
    if type(last) is Instructions and _fits(last.code + stage):
        stages, stage = stages[:-1], last.code + stage
    is_random = not _DRAWING.isdisjoint(opcodes_in(stage))
    head = plan.head if stages or is_random else stage
    return replace(plan, stages=(*stages, Instructions(stage, is_random)), size=size, head=head)


def _fits(code: bytes) -> bool:
    """Whether every program that is drawn from these instructions is short enough."""
    rows = np.frombuffer(code).reshape(-1, INSTRUCTION_BYTES // 8)[:, :2].astype(int).tolist()
    longest = [0] * (len(rows) + 1)  # from each instruction on
    for at, (code, count) in reversed(list(enumerate(rows))):
        if code == Opcode.SKIP:
            longest[at] = longest[at + 1 + count]
        elif code in (Opcode.CHANCE, Opcode.PICK):
            longest[at] = max(longest[at + 1 : at + 1 + (count if code == Opcode.PICK else 2)])
        else:
            longest[at] = longest[at + 1] + {Opcode.JITTER: 4, Opcode.CENTER_CROP: 2}.get(code, 1)
    return longest[0] <= MAX_INSTRUCTIONS


def _after_geometry(plan: Plan, step: Step, geometry: Geometry, fidelity: Fidelity) -> Plan:
    _require_levels(geometry, len(plan.mode))
    least, most = getattr(geometry, "ratio", (1, 1))
    if least >= 2 or most <= 0.5:
        raise NotNative("its ratio can give an empty crop")
    if plan.table:
        _require_same_result_on_levels(step, geometry, plan.table, fidelity)
    elif hasattr(geometry, "interpolation"):
        _require_pillows_pixels(fidelity, "resize")
    try:
        code = instructions.for_geometry(geometry, on_tensor=plan.table is not None)
    except (TypeError, ValueError) as error:
        raise NotNative(str(error)) from None
    return _with_stage(plan, code, geometry._size_after(plan.size))


def _after_augmentation(plan: Plan, step: Step, drawer: Augmentation, fidelity: Fidelity) -> Plan:
    on_tensor = plan.table is not None
    if plan.mode != "RGB":
        raise NotNative("augmentations are native only on RGB images")
    if fidelity and (on_tensor or isinstance(drawer, augmentation.GaussianBlur | RandomErasing)):
        raise NotNative(_INEXACT)
    _require_pillows_pixels(fidelity, *OPERATIONS)
    _require_effect_settings(step, drawer, on_tensor)
    stage = instructions.for_augmentation(drawer, plan.size, on_tensor)
    size = None if getattr(drawer, "expand", False) else plan.size
    plan = _with_stage(plan, partial(_augment, drawer, on_tensor) if stage is None else stage, size)
    return replace(plan, mode="L") if getattr(drawer, "num_output_channels", 3) == 1 else plan


def _augment(
    drawer: Augmentation, on_tensor: bool, image: DeferredImage, draws: KernelDraws
) -> DeferredImage:
    for effect in drawer._draw(draws, image.size, 3):
        image = effects.apply(effect, image, on_tensor)
    return image


def _after_branching(plan: Plan, drawer: Branching, fidelity: Fidelity) -> Plan:
    start = Plan(plan.mode, plan.size, table=plan.table)
    try:
        branches = [_after(start, steps, fidelity, is_held=True) for steps in drawer._branches()]
        if any((x.mode, x.table, x.eraser) != (plan.mode, plan.table, None) for x in branches):
            raise NotNative("it holds a conversion")
    except NotNative as reason:
        failure = NotNative(str(reason))
        if type(drawer) is RandomApply and not plan.table:
            failure.chooser, drawer.transforms = drawer, []  # a plan keeps none of the user's code
        raise failure from None
    sizes, (*others, last) = {each.size for each in branches}, branches[-1].stages or [None]
    size = sizes.pop() if len(sizes) == 1 else None
    if type(drawer) is RandomApply and type(last) is Instructions and not others:
        limit = limit_of(drawer.p, or_equal=not drawer._draws_as_v2)
        return _with_stage(plan, instructions.by_chance(limit, last.code), size)
    return _with_stage(plan, partial(_branch, drawer, branches), size)


def _branch(
    drawer: Branching, branches: list[Plan], image: DeferredImage, draws: KernelDraws
) -> DeferredImage:
    return branches[drawer._draw(draws)].draw(image, draws)


def _require_pillows_pixels(fidelity: Fidelity, *operations: str) -> None:
    if fidelity and not all(map(is_exact, operations)):
        raise NotNative("this Pillow rounds otherwise than the kernel")


def _require_levels(drawer: Transform, channels: int) -> None:
    try:
        fill = levels_of(getattr(drawer, "fill", 0), channels, float)
    except (TypeError, ValueError) as error:
        raise NotNative(str(error)) from None
    if not all(level in range(256) for level in fill):
        raise NotNative("its fill is not a level from 0 to 255")


def _require_same_result_on_levels(
    step: Step, geometry: Geometry, table: LookupTable, fidelity: Fidelity
) -> None:
    """Raises NotNative unless the step gives the same result before the conversions.

    The kernel moves pixels first and converts them last, whatever order the user wrote.
    """
    if fidelity is Fidelity.STRIDES:
        raise NotNative(_INEXACT)
    fill = geometry._fill()
    black_stays_zero = fill == 0 and not table.values[:, 0].any()
    if fill is not None and not (table.is_identity() or black_stays_zero):
        raise NotNative("it may pad values that are already scaled; put it before them")
    mode = getattr(geometry, "interpolation", InterpolationMode.NEAREST)
    if mode is InterpolationMode.NEAREST:
        return
    bilinear, bicubic = mode is InterpolationMode.BILINEAR, mode is InterpolationMode.BICUBIC
    # v1 resizes any tensor as floats.
    is_in_integers = is_v2(step) and table.is_identity() and (bilinear or bicubic)
    if fidelity and not (is_in_integers and is_exact(f"{mode.value} on a tensor")):
        raise NotNative(_INEXACT)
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
