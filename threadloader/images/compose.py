"""Runs a Compose on a PIL image with torchvision's very draws and pixels, in far less Python.

Datasets change their transforms as they run, so a step is compared with the settings that its stage
was made for every time. Anything that is not sure to be exact runs as written.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from ..isolation.current import current
from ..isolation.random_patches import patch_random_functions
from ..isolation.streams import Streams
from ..transforms.base import Step
from .image import DeferredImage
from .local import deferring, local, reporting
from .lookup import LookupTable
from .pending import MODES, access_of, is_pillows
from .pipeline import Convert, Move, Stage, make_stage, to_pil_or_tensor
from .probes import noise
from .recognise import BEHAVIOUR, NotNative, as_drawer, is_conversion, known_name

_MOST_ENTRIES = 16  # for one class
_TRIALS = 3
_verdicts: dict[type, bool] = {}  # of the trials

Action = Callable[[Any, Any], Any]  # takes the value and the step


class _Entry(NamedTuple):
    context: tuple[Any, ...]  # the class's methods, and the mode and table of the image
    settings: dict[str, Any]
    action: Action


class _Values:
    """Stands for a tensor or an array among a step's settings, and equals one like it."""

    def __init__(self, values: Any) -> None:
        self._kind, self._contents = type(values), (values.dtype, values.tolist())

    def __eq__(self, other: Any) -> bool:
        return type(other) is self._kind and (other.dtype, other.tolist()) == self._contents


def run_exactly(steps: Iterable[Step], value: Any) -> Any:
    """Applies the steps to `value`. The result may be deferred: see `to_pil_or_tensor`."""
    for step in steps:
        if type(value) is DeferredImage:
            action = _action_for(step, value.mode, value.table)
        elif is_pillows(value) and value.mode in MODES:
            action = _action_for(step, value.mode, None)
        else:
            action = _run_as_written
        value = action(value, step)
    return value


def exact_drawer(step: Step) -> Any:
    """Our transform that makes the very draws of a geometric step, or None if there is none."""
    action = _action_for(step, "RGB", None)
    return getattr(action.args[0], "drawer", None) if isinstance(action, partial) else None


def _run_as_written(value: Any, step: Step) -> Any:
    return step(to_pil_or_tensor(value))


def _run_chain(value: Any, chain: Any) -> Any:
    return run_exactly(chain.transforms, value)


def _action_for(step: Step, mode: str, table: LookupTable | None) -> Action:
    kind = type(step)
    if kind not in local.stages:
        if not (known_name(step) or is_conversion(step)):
            return _run_as_written
        methods = attrgetter(*(name for name in BEHAVIOUR if hasattr(kind, name)))
        local.stages[kind] = methods, []
    methods, entries = local.stages[kind]
    context, settings = (methods(kind), mode, table, torch.get_default_dtype()), step.__dict__
    for entry in entries:
        try:
            if entry.context == context and entry.settings == settings:
                return entry.action
        except (ValueError, RuntimeError):  # an array has taken the place of a number
            continue
    action = _make_action(step, mode, table)
    entries.insert(0, _Entry(context, _snapshot(settings), action))
    del entries[_MOST_ENTRIES:]
    return action


def _snapshot(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return _Values(value)
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_snapshot, value))
    return value


def _make_action(step: Step, mode: str, table: LookupTable | None) -> Action:
    name = known_name(step)
    if name == "Compose":
        return _run_chain
    if torch.get_default_dtype() != torch.float32 and not is_conversion(step):
        return _run_as_written  # its draws follow that dtype
    with suppress(NotNative):
        if name == "RandomApply" and table is None:
            drawer: Any = as_drawer(step)
            return lambda value, step: _run_chain(value, step) if drawer._draw() else value
        stage = make_stage(step, mode, table, exact=True)
        if isinstance(stage, Convert):
            return stage
        if _passes_trials(stage):
            return partial(_run_stage, stage)
    return _run_as_written


def _run_stage(stage: Stage, value: Any, step: Step) -> Any:
    """Runs the native stage on a deferred image, and the step's own code on any other.

    A stage would copy all of a decoded image, even for a small crop, and load a file early.
    """
    if type(value) is DeferredImage or not local.defers or access_of(value):
        return stage(value, step)
    return stage.drawer(value) if isinstance(stage, Move) else step(value)


def _passes_trials(stage: Stage) -> bool:
    kind = type(stage.step)
    if kind not in _verdicts and (current.streams or local.defers):
        patch_random_functions()  # so that a trial leaves no trace
        trials = [_outcomes(stage, seed) for seed in range(_TRIALS)]
        agrees = all(ours == theirs for ours, theirs in trials)
        if agrees and all(isinstance(ours[0], type) for ours, _ in trials):
            return False  # these settings have shown nothing, but others may
        _verdicts[kind] = agrees
    return _verdicts.get(kind, True)


def _outcomes(stage: Stage, seed: int) -> list[tuple[Any, ...]]:
    """Runs the stage and the step itself on one test image, and returns both outcomes.

    Another release of torchvision may draw otherwise, so the two are compared before use.
    """
    outcomes: list[tuple[Any, ...]] = []
    for action in (stage, _run_as_written):
        streams = Streams(seed)
        with deferring(False), reporting(), streams.active():
            try:
                image = to_pil_or_tensor(action(noise(stage.mode, 301, 263), stage.step))
                outcomes.append((image.size, image.mode, image.info, image.tobytes()))
            except Exception as error:  # such as a crop that is larger than this image
                outcomes.append((type(error),))
        outcomes[-1] += (streams.torch.get_state().numpy().tobytes(),)
    return outcomes
