"""Shortcuts for OpenCV's and torchvision's decoders, for which the kernel decodes a plain JPEG."""

import io
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...patching import FunctionProxy, Loss, When, patch, replace_everywhere
from .. import kernel, probes
from ..image import DeferredImage
from ..local import BY_KERNEL, deferring, local, reporting
from .diverting import shortcuts

_MOST_BYTES, _MOST_PIXELS = 1 << 28, 1 << 27
# OpenCV's flags.
_UNCHANGED, _GRAYSCALE, _COLOR, _IGNORE_ORIENTATION, _COLOR_RGB = -1, 0, 1, 128, 256


def _open(source: Any, turns_upright: bool) -> DeferredImage | None:
    """A path or a file's bytes as an image, unless it is no plain JPEG or may have to be turned."""
    (opened,) = kernel.open_jpegs((source,), _MOST_BYTES)
    if opened is None:
        return None
    data, mode, size, _, has_tags = opened
    if mode is None or (has_tags and turns_upright) or size[0] * size[1] > _MOST_PIXELS:
        return None
    return DeferredImage(data, size, mode)


def _decode(image: DeferredImage, *channels: int) -> np.ndarray:
    out = np.empty((image.height, image.width, *channels), np.uint8)
    kernel.render((image.source,), (b"",), np.atleast_3d(out), True, kernel.IDENTITY_TABLE)
    local.report[BY_KERNEL] += 1
    return out


def _as_jpeg(buffer: Any) -> bytes | None:
    is_row = type(buffer) is np.ndarray and (buffer.dtype, buffer.ndim) == (np.uint8, 1)
    return buffer.tobytes() if is_row and buffer[:2].tobytes() == b"\xff\xd8" else None


@cache
def _agrees(ours: Callable[[bytes], Any], theirs: Callable[[np.ndarray], Any]) -> bool:
    """Whether a library's own JPEG decoder gives the kernel's pixels."""
    with deferring(False), reporting():
        for mode, subsampling in [("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2)]:
            probes.noise(mode, 67, 53).save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
            if not np.array_equal(ours(file.getvalue()), theirs(np.array(file.getbuffer()))):
                return False
    return True


# ---- OpenCV


def _as_opencv(source: Any, flags: Any = _COLOR) -> np.ndarray | None:
    if type(flags) is not int or any(name in os.environ for name in _OPENCVS_LIMITS):
        return None
    colours = flags if flags == _UNCHANGED else flags & ~_IGNORE_ORIENTATION
    cv2: Any = sys.modules["cv2"]
    if colours not in (_UNCHANGED, _GRAYSCALE, _COLOR, getattr(cv2, "IMREAD_COLOR_RGB", None)):
        return None
    if not (image := _open(source, turns_upright=not flags & _IGNORE_ORIENTATION)):
        return None
    if image.mode == "L" and colours in (_UNCHANGED, _GRAYSCALE):
        return _decode(image)
    if colours == _GRAYSCALE:  # which is the file's luma, and not made from its colours
        return None
    pixels = _decode(image, 3)
    return pixels if colours == _COLOR_RGB else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR, pixels)


_OPENCVS_LIMITS = [f"OPENCV_IO_MAX_IMAGE_{what}" for what in ("WIDTH", "HEIGHT", "PIXELS")]


def _by_opencv(buffer: np.ndarray) -> Any:
    return sys.modules["cv2"].imdecode(buffer, _COLOR)


def _imread(filename: Any = None, flags: Any = _COLOR, *more: Any, **others: Any) -> Any:
    is_plain = not (more or others) and type(filename) is str and filename.isascii()
    return _as_opencv(filename, flags) if is_plain else None


def _imdecode(buf: Any = None, flags: Any = None, *more: Any, **others: Any) -> Any:
    data = None if more or others else _as_jpeg(buf)
    return _as_opencv(data, flags) if data else None


@patch("cv2", When.IMAGES, ["imread", "imdecode"], loss=Loss.SPEED)
def _decode_for_opencv(cv2: Any) -> None:
    """The kernel decodes a plain JPEG, unless it may need turning upright."""

    def call(shortcut: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = shortcut(*args, **kwargs) if _agrees(_as_opencv, _by_opencv) else None
        return original(*args, **kwargs) if result is None else result

    def proxy(original: Any, shortcut: Any) -> tuple[Any, FunctionProxy]:
        quick = partial(call, shortcut, original)
        return original, FunctionProxy(original, lambda: quick if local.defers else None, "cv2")

    replace_everywhere([proxy(cv2.imread, _imread), proxy(cv2.imdecode, _imdecode)])


# ---- torchvision


def _as_torchvision(source: Any, mode: str = "RGB", turns: bool = False) -> torch.Tensor | None:
    if mode not in ("UNCHANGED", "GRAY", "RGB") or not (image := _open(source, turns)):
        return None
    if (mode, image.mode) == ("GRAY", "RGB"):
        return None
    pixels = _decode(image, 3 if mode == "RGB" else len(image.mode))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _by_torchvision(buffer: np.ndarray) -> Any:
    rgb = sys.modules["torchvision.io.image"].ImageReadMode.RGB.value
    return torch.ops.image.decode_image(torch.from_numpy(buffer), rgb, False)


def _decode_image(
    input: Any = None, mode: Any = "UNCHANGED", apply_exif_orientation: Any = False, **others: Any
) -> torch.Tensor | None:
    module = sys.modules["torchvision.io.image"]
    if type(input) is torch.Tensor and input.dtype == torch.uint8 and input.is_cpu:
        source: Any = _as_jpeg(input.numpy()) if input.is_contiguous() else None
    else:
        source = str(input) if type(input) is str or isinstance(input, Path) else None
    name = mode.upper() if type(mode) is str else type(mode) is module.ImageReadMode and mode.name
    if others or not (source and name and type(apply_exif_orientation) is bool):
        return None
    if torch.jit.is_tracing() or not _agrees(_as_torchvision, _by_torchvision):
        return None
    result = _as_torchvision(source, name, apply_exif_orientation)
    if result is not None and hasattr(module, "_warn_deprecated"):
        module._warn_deprecated()
    return result


def _decode_jpeg(
    input: Any = None, mode: Any = "UNCHANGED", device: Any = "cpu", *more: Any, **others: Any
) -> torch.Tensor | None:
    is_plain = type(input) is torch.Tensor and device == "cpu"
    return _decode_image(input, mode, *more, **others) if is_plain else None


shortcuts(
    "torchvision.io.image",
    {"decode_image": _decode_image, "decode_jpeg": _decode_jpeg},
    "The kernel decodes a plain JPEG, also for `read_image`.",
    needs=["ImageReadMode"],
)
