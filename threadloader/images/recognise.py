"""Recognises transforms: ours, and torchvision's v1 and v2 without importing them.

Only an exact, unmodified type counts. Anything else might do anything, and runs as written.
"""

import inspect
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from ..transforms import augmentation, automatic, branching, geometry
from ..transforms.base import Step, Transform
from ..transforms.policies import sub_policies

Ours = TypeVar("Ours", bound=Transform)
Drawer = augmentation.Augmentation | branching.Branching

# Steps whose result for a pixel's channel depends on nothing but its level there.
_CONVERSIONS = {
    "ConvertImageDtype",
    "Identity",
    "MaybePILToTensor",
    "MaybeToTensor",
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
        geometry.Pad,
        geometry.RandomCrop,
        geometry.RandomHorizontalFlip,
        geometry.RandomResizedCrop,
        geometry.RandomVerticalFlip,
        geometry.Resize,
    )
}
_DRAWING_STEPS: dict[str, type[Drawer]] = {
    kind.__name__: kind
    for kind in (
        augmentation.ColorJitter,
        augmentation.GaussianBlur,
        augmentation.Grayscale,
        augmentation.RandomAffine,
        augmentation.RandomErasing,
        augmentation.RandomGrayscale,
        augmentation.RandomRotation,
        augmentation.RandomSolarize,
        automatic.AutoAugment,
        automatic.RandAugment,
        automatic.TrivialAugmentWide,
        branching.RandomApply,
        branching.RandomChoice,
    )
}
BEHAVIOUR = (
    *("__call__", "forward", "transform", "get_params", "make_params"),
    *("_apply_image_or_video_transform", "_augmentation_space", "_get_random_item"),
    *("_call_kernel", "_draw", "_generate_value", "_get_params", "_transform"),
)
_LIBRARIES = ("threadloader.transforms.", "torchvision.transforms.", "torch.nn.modules.")
_TIMM = "timm.data.transforms"
TIMM_CROP = "RandomResizedCropAndInterpolation"
_CHAINS = ("Compose", "ModuleList", "Sequential")
_NAMES = {*_CONVERSIONS, *_GEOMETRY_STEPS, *_DRAWING_STEPS, *_CHAINS, TIMM_CROP}


class NotNative(Exception):
    """Says why a step has to run as written."""

    chooser: Any = None  # see Plan


def is_v2(step: Step) -> bool:
    return type(step).__module__.startswith("torchvision.transforms.v2.")


def known_name(step: Step) -> str | None:
    """The class name of a library's transform whose behaviour nobody has replaced."""
    kind = type(step)
    libraries = (_TIMM,) if kind.__module__ == _TIMM else _LIBRARIES
    if not kind.__module__.startswith(libraries):
        return None
    if getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None):
        return None
    for method in filter(None, (getattr(step, name, None) for name in BEHAVIOUR)):
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if not home.startswith(libraries) or getattr(method, "__self__", step) is not step:
            return None
    return kind.__name__


def flatten(transform: Any) -> Iterator[Step]:
    """The steps of nested Compose and Sequential objects, in the order in which they run."""
    name = known_name(transform)
    if name == "Compose":
        for step in transform.transforms:
            yield from flatten(step)
    elif name == "Sequential":
        for step in transform:
            yield from flatten(step)
    else:
        yield transform


def is_conversion(step: Step) -> bool:
    """Whether a lookup table can stand for the step."""
    return type(step).__name__ in _CONVERSIONS and known_name(step) is not None


def may_be_known(kind: type) -> bool:
    return kind.__name__ in _NAMES and kind.__module__.startswith((*_LIBRARIES, _TIMM))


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
    return _rebuilt(step, kind, settings)


def as_drawer(step: Any) -> Drawer | None:
    """Our transform that draws as `step` does now, if it is an augmentation or picks a branch."""
    kind = _DRAWING_STEPS.get(known_name(step) or "")
    if kind is None:
        return None
    settings = _settings_for(kind, step)
    if kind is augmentation.RandomErasing and is_v2(step) and settings["value"] is None:
        settings["value"] = "random"
    drawer = _rebuilt(step, kind, settings)
    if not isinstance(step, Transform):
        drawer._draws_as_v2 = is_v2(step)
        if isinstance(drawer, automatic.FromMenu):
            _require_usual_menu(step, drawer)
    return drawer


def _rebuilt(step: Step, kind: type[Ours], settings: dict[str, Any]) -> Ours:
    if is_v2(step):
        _require_unedited(step)
    try:
        ours = kind(**settings)
    except (TypeError, ValueError) as error:
        raise NotNative(str(error)) from None
    # A constructor reads `size=128` or `hue=(0, 0)` otherwise than a step that was edited to it.
    for name in settings.keys() - {"interpolation", "transforms"}:
        kept, given = getattr(ours, name), settings[name]
        if kept is not given and _plain(kept) != _plain(given):
            raise NotNative(f"its {name} is not in the form that its constructor gives")
    sides = np.ravel(settings.get("size") or 0)
    if not (isinstance(step, Transform) or kind is geometry.CenterCrop or sides.dtype.kind in "iu"):
        raise NotNative("its size is not in ints")
    return ours


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


@cache
def _argument_names(kind: Any) -> list[str]:
    return list(inspect.signature(kind).parameters)


def _settings_for(kind: Any, step: Step) -> dict[str, Any]:
    try:
        settings = {name: getattr(step, name) for name in _argument_names(kind)}
    except AttributeError as error:  # one unpickled from another version of its library
        raise NotNative(f"it lacks the setting {error.name}") from None
    return {name: [*value] if type(value) is list else value for name, value in settings.items()}


def _require_usual_menu(step: Any, drawer: automatic.FromMenu) -> None:
    """Raises NotNative if an automatic augmentation's operations have been edited.

    People edit these tables to drop an operation, to tame one or to bring their own policy.
    """
    if isinstance(drawer, automatic.AutoAugment):
        pairs = getattr(step, "_policies" if is_v2(step) else "policies", None)
        if pairs != sub_policies(drawer.policy):
            raise NotNative("its policy was changed after it was made")
    if not is_v2(step):
        return  # v1 has a method, which known_name has seen to
    bins, width, height = getattr(drawer, "num_magnitude_bins", 10), 301, 203
    theirs = []
    for name, (make, signed) in getattr(step, "_AUGMENTATION_SPACE", {}).items():
        magnitudes = make(bins, height, width)
        theirs.append((name, None if magnitudes is None else magnitudes.tolist(), signed))
    ours = [
        (name, drawer._magnitudes(name, bins, (width, height)), name in automatic.SIGNED)
        for name in drawer._menu
    ]
    if theirs != ours:
        raise NotNative("its operations or their magnitudes were changed")


def _require_unedited(step: Any) -> None:
    """Raises NotNative if a v2 transform's settings were edited after it was made.

    v2 works from private copies of two settings, which a later edit does not reach.
    """
    if hasattr(step, "_log_ratio"):
        if not torch.equal(
            step._log_ratio, torch.tensor(step.ratio, device=step._log_ratio.device).log()
        ):
            raise NotNative("its ratio was changed after it was made")
    elif hasattr(step, "_fill") and step._fill != {"others": _as_list(step.fill)}:
        raise NotNative("its fill depends on the type or was changed after it was made")


def _as_list(fill: Any) -> Any:
    return list(fill) if isinstance(fill, tuple) else fill
