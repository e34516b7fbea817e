"""Runs a Compose on a PIL image through plans, with torchvision's very draws and pixels.

Datasets change their transforms as they run, so steps are compared with the settings that their
plan was made for every time. Anything that is not sure to be exact runs as written.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..interrupts import SafeLock
from ..isolation.current import current
from ..isolation.streams import Streams
from ..patching import PatchError, When, activate
from ..transforms.base import Step
from ..transforms.operations import Size
from . import pending
from .draws import KernelDraws
from .local import STEPS, deferring, local, reporting
from .plan import Plan
from .planning import Fidelity, make_plan, name_of
from .probes import noise
from .recognise import flatten
from .snapshots import StepSnapshot, Watch

_MOST_PLANS, _MOST_RECIPES = 16, 256  # for one row of classes; of such rows
_TRIALS = 3

_plans: dict[tuple[Any, ...], list[tuple[list[Any], Plan]]] = {}  # with their steps' snapshots
_verdicts: dict[tuple[Any, ...], bool] = {}  # of the trials
_planning = SafeLock()


def run(steps: Any, value: Any) -> Any:
    """Applies the steps to `value`."""
    steps, at = steps if type(steps) is list else [*steps], 0
    while at < len(steps):
        if (pixels := pending.at_hand(value)) is None:
            value, at = steps[at](value), at + 1
            continue
        watch = local.watches.get(key := (id(steps), at, pixels.mode))
        plan = watch.plan if watch and watch.is_unchanged() else _watched_plan(key, steps)
        if plan.count:
            value, at = plan.apply(value, pixels), at + plan.count
        if plan.chooser:
            draws = KernelDraws(current.streams)
            applies = plan.chooser._draw(draws)
            draws.finish()
            value, at = run(steps[at].transforms, value) if applies else value, at + 1
        elif plan.obstacle:
            value, at = steps[at](value), at + 1
    return value


def _watched_plan(key: tuple[int, int, str], steps: list[Step]) -> Plan:
    _, at, mode = key
    plan, watches = plan_for(steps[at:], mode), local.watches
    local.report[STEPS, plan.text] += 1
    if len(watches) > _MOST_RECIPES:
        watches.clear()
    # Not at first sight, since a dataset may make a new Compose for each sample.
    watches[key] = Watch(steps, at, plan) if key in watches else None
    return plan


def as_written(steps: Sequence[Step], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def plan_for(
    steps: Sequence[Step],
    mode: str,
    size: Size | None = None,
    fidelity: Fidelity = Fidelity.STRIDES,
) -> Plan:
    """The plan for the leading steps, as they are now."""
    key = mode, size, fidelity, torch.get_default_dtype(), *map(type, steps)
    if plan := _find(key, steps):
        return plan
    with _planning:
        if plan := _find(key, steps):
            return plan
        plan = make_plan(steps, mode, size, fidelity)
        snapshots = [*map(StepSnapshot, steps[: plan.count + 1])]
        if plan.count and not _passes_trials(plan, steps[: plan.count], mode, size):
            plan = Plan(
                mode, size, obstacle=f"{name_of(steps[0])} (a trial of the kernel differed)"
            )
        if len(_plans) >= _MOST_RECIPES:
            _plans.clear()
        _plans[key] = [(snapshots, plan), *_plans.get(key, ())][:_MOST_PLANS]
        return plan


def _find(key: tuple[Any, ...], steps: Sequence[Step]) -> Plan | None:
    for snapshots, plan in _plans.get(key, ()):
        try:
            if snapshots == steps[: len(snapshots)]:
                return plan
        except (ValueError, RuntimeError):  # an array has taken the place of a number
            continue
    return None


def _passes_trials(plan: Plan, steps: Sequence[Step], mode: str, size: Size | None) -> bool:
    """Another release of torchvision may draw otherwise, so each recipe is tried before use."""
    leaves = [leaf for step in steps for leaf in flatten(step)]
    key = mode, *map(type, leaves)
    if plan.stages == () and not plan.eraser:  # a table is made by the steps themselves
        return True
    if key not in _verdicts:
        try:
            activate(When.DRAWS)  # so that a trial leaves no trace
        except PatchError:
            return False
        side = min(int(max(263, *np.ravel(getattr(leaves[0], "size", None) or 0))), 2000)
        with deferring(False), reporting():
            image = noise(mode, *size or (side + 38, side))
            _verdicts[key] = all(
                _outcome(lambda: plan.apply(image, pending.at_hand(image)), seed)
                == _outcome(lambda: as_written(steps, image), seed)
                for seed in range(_TRIALS)
            )
    return _verdicts[key]


def _outcome(make: Any, seed: int) -> tuple[Any, ...]:
    streams = Streams(seed)
    with streams.active():
        try:
            result = make()
        except Exception as error:
            return (type(error),)
    if isinstance(result, Image.Image):
        values: Any = result.size, result.mode, result.info, result.tobytes()
    else:
        values = result.shape, result.contiguous().view(torch.uint8).numpy().tobytes()
    return type(result), values, streams.torch.get_state().tolist(), streams.python.random()
