"""What workers change in Pillow and torchvision, to give any dataset the kernel's speed."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from ...patching import When, activate
from .. import kernel, pending, probes
from ..local import deferring, local
from ..replaced import replaced_function

# Importing these declares their patches.
from . import decoders, enhancers, files, pillow, timm, torchvision, transformers  # noqa: F401

_NO_IMAGES = (torch.Tensor, str, int, float, bytes, np.generic, type(None))


def deferred_images(is_wanted: bool = True) -> AbstractContextManager[None]:
    """Switches deferred images on for this thread. Call `finish` before leaving."""
    if is_wanted:
        kernel.warn_if_missing()
    if not is_wanted or kernel.MISSING or replaced_function() or not probes.is_exact("pending"):
        return deferring(False)
    activate(When.IMAGES | When.CACHE if local.cache else When.IMAGES)
    return deferring(files.defer_loading.is_applied)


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
