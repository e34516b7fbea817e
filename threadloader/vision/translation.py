"""Recognises transforms: ours, and torchvision's v1 and v2 without importing them.

Only an exact, unmodified type counts. Anything else might do anything, and runs as written.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from .transforms import geometry
from .transforms.base import Step, Transform

# Steps whose result for a pixel's channel depends on nothing but its level there.
_TONE_STEPS = {
    "ConvertImageDtype",
    "Identity",
    "Normalize",
    "PILToTensor",
    "ToDtype",
    "ToImage",
    "ToPureTensor",
    "ToTensor",
}
_GEOMETRY_STEPS = {
    kind.__name__: kind
    for kind in (
        geometry.CenterCrop,
        geometry.RandomCrop,
        geometry.RandomHorizontalFlip,
        geometry.RandomResizedCrop,
        geometry.RandomVerticalFlip,
        geometry.Resize,
    )
}
_BEHAVIOUR = ("__call__", "forward", "transform", "get_params", "make_params")
_LIBRARIES = ("threadloader.vision.", "torchvision.transforms.", "torch.nn.modules.")


class NotNative(Exception):
    """Says why a step has to run as written."""


def is_v2(step: Step) -> bool:
    return type(step).__module__.startswith("torchvision.transforms.v2.")


def known_name(step: Step) -> str | None:
    """The class name of a library's transform whose behaviour nobody has replaced."""
    kind = type(step)
    if not kind.__module__.startswith(_LIBRARIES):
        return None
    if getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None):
        return None
    for method in filter(None, (getattr(step, name, None) for name in _BEHAVIOUR)):
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if not home.startswith(_LIBRARIES) or getattr(method, "__self__", step) is not step:
            return None
    return kind.__name__


def flatten(transform: Any) -> Iterator[Step]:
    """The steps of nested Compose and Sequential objects, in the order in which they run."""
    name = known_name(transform)
    if name == "Compose" or (name and vars(type(transform)).get("_is_plain_chain")):
        for step in transform.transforms:
            yield from flatten(step)
    elif name == "Sequential":
        for step in transform:
            yield from flatten(step)
    else:
        yield transform


def is_tone(step: Step) -> bool:
    return known_name(step) in _TONE_STEPS


def as_geometry(step: Step) -> geometry.Geometry | None:
    """Our transform with the settings that `step` has now, if it is one that moves pixels."""
    kind = _GEOMETRY_STEPS.get(known_name(step) or "")
    if kind is None:
        return None
    settings = _settings_for(kind, step)
    if is_v2(step) and kind is geometry.RandomCrop:
        kind = geometry.RandomCropV2
        if settings["padding"]:
            left, right, top, bottom = settings["padding"]
            settings["padding"] = left, top, right, bottom
    if is_v2(step):
        _require_unedited(step)
    try:
        return kind(**settings)
    except (TypeError, ValueError) as error:
        raise NotNative(str(error)) from None


def _settings_for(kind: type[Transform], step: Step) -> dict[str, Any]:
    return {name: getattr(step, name) for name in inspect.signature(kind).parameters}


def _require_unedited(step: Any) -> None:
    """v2 works from private copies of two settings, which a later edit does not reach."""
    if hasattr(step, "_log_ratio"):
        if not torch.equal(step._log_ratio, torch.tensor(step.ratio).log()):
            raise NotNative("its ratio was changed after it was made")
    elif hasattr(step, "_fill") and step._fill != {"others": _as_list(step.fill)}:
        raise NotNative("its fill depends on the type or was changed after it was made")


def _as_list(fill: Any) -> Any:
    return list(fill) if isinstance(fill, tuple) else fill
