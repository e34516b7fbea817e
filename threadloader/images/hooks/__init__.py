"""What workers change in Pillow and torchvision, to give any dataset the kernel's speed."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from ...isolation.patching import once
from ...transforms.base import Compose
from .. import kernel, pending, probes
from ..local import deferring, local
from ..replaced import replaced_function
from .diverting import add_shortcut
from .pillow import hook_pillow
from .timm import hook_timm
from .torchvision import hook_folders, hook_v1, hook_v2, run_compose

_NO_IMAGES = (torch.Tensor, str, int, float, bytes, np.generic, type(None))


def deferred_images(is_wanted: bool = True) -> AbstractContextManager[None]:
    """Switches deferred images on for this thread. Call `finish` before leaving."""
    if is_wanted:
        kernel.warn_if_missing()
    if not is_wanted or kernel.MISSING or replaced_function() or not probes.is_exact("pending"):
        return deferring(False)
    hook_pillow()
    _hook_our_compose()
    # By a name that each defines, since another worker may be importing it right now.
    if hasattr(sys.modules.get("torchvision.transforms"), "Compose"):
        hook_v1()
        if hasattr(sys.modules.get("torchvision.transforms.v2"), "Compose"):
            hook_v2()
    if hasattr(sys.modules.get("torchvision.datasets.folder"), "ImageFolder"):
        hook_folders()
    if hasattr(sys.modules.get("timm.data.auto_augment"), "rand_augment_transform"):
        hook_timm()
    return deferring(True)


@once
def _hook_our_compose() -> None:
    add_shortcut(Compose.__call__, run_compose)


def finish(result: Any) -> None:
    """Renders every pending image in `result`, which is about to leave the thread.

    One could be anywhere in an object of the user's, so in doubt all get their pixels.
    """
    pending.sweep()
    if local.older and _may_hold_images(result):
        pending.make_all_plain()


def _may_hold_images(value: Any, depth: int = 8) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.hasobject
    if isinstance(value, tuple) or type(value) in (list, dict):
        items = value.values() if type(value) is dict else value
        return not depth or any(_may_hold_images(item, depth - 1) for item in items)
    return not isinstance(value, _NO_IMAGES)
