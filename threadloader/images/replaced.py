"""Finds a function of Pillow's or torchvision's that the program has replaced with its own.

The kernel stands in for those functions, and would leave such a replacement out.
"""

import sys
from operator import attrgetter
from typing import Any

import torch
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps, JpegImagePlugin

_ENHANCERS = ("Brightness", "Color", "Contrast", "Sharpness")
_IMAGE_METHODS = "convert copy crop filter load point resize rotate tobytes transform transpose"
# By name, since libraries such as fastai add harmless methods to Pillow's classes.
_PILLOW = {
    Image: ["blend", "merge", *(f"Image.{name}" for name in _IMAGE_METHODS.split())],
    ImageEnhance: [f"{kind}.{name}" for kind in _ENHANCERS for name in ("__init__", "enhance")],
    ImageFile: ["ImageFile.load"],
    ImageFilter: ["BoxBlur.filter", "GaussianBlur.filter"],
    ImageOps: ["autocontrast", "equalize", "expand", "invert", "posterize", "solarize"],
    JpegImagePlugin: ["jpeg_factory", "JpegImageFile._open", "JpegImageFile.load_read"],
}


def _exists(module: Any, name: str) -> bool:
    owner, _, last = name.rpartition(".")
    return hasattr(getattr(module, owner, None) if owner else module, last)


_PILLOW = {module: [x for x in names if _exists(module, x)] for module, names in _PILLOW.items()}
_PILLOW_GETTERS = [(module, attrgetter(*names)) for module, names in _PILLOW.items()]
_TORCHVISION = [
    f"torchvision.transforms.{name}"
    for name in [
        "functional",
        "_functional_pil",
        "_functional_tensor",
        "autoaugment",
        "v2.functional",
    ]
]
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")
_LIBRARIES = {"PIL", "torchvision", "torch", "threadloader", "typing", "builtins"}

_latest: list[tuple[list[Any], str | None]] = [([], None)]  # what was looked at, and the answer


def is_replacement(value: Any, library: str = "") -> bool:
    """Whether a function comes from outside Pillow, torchvision and `library`.

    It goes by the code's file, since `functools.wraps` copies a function's names.
    """
    home = getattr(value, "__globals__", {}).get("__name__") or type(value).__module__
    is_function = callable(value) and not isinstance(value, type)
    return is_function and home.partition(".")[0] not in (*_LIBRARIES, library)


def replaced_function() -> str | None:
    """The name of one such function, or None. It takes microseconds while nothing changes."""
    if any(getattr(torch.nn.modules.module, name, None) for name in _GLOBAL_HOOKS):
        return "torch.nn.Module.__call__, through a global forward hook"
    modules = {name: vars(sys.modules[name]) for name in _TORCHVISION if name in sys.modules}
    pillow = [Image.OPEN.get("JPEG"), *(get(module) for module, get in _PILLOW_GETTERS)]
    seen, answer = _latest[0]
    if seen == [pillow, modules]:
        return answer
    modules = {name: values.copy() for name, values in modules.items()}
    functions = {
        f"{module.__name__}.{name}": attrgetter(name)(module)
        for module, names in _PILLOW.items()
        for name in names
    }
    functions["PIL.Image.OPEN['JPEG']"] = (pillow[0] or [None])[0]
    for module, values in modules.items():
        functions |= {f"{module}.{name}": value for name, value in values.items()}
    answer = next((name for name, value in functions.items() if is_replacement(value)), None)
    _latest[0] = [pillow, modules], answer
    return answer
