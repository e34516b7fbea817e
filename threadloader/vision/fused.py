"""The kernel for people with a Dataset of their own."""

from typing import Any

from . import kernel
from .decoding import Options
from .picture import as_written, open_source
from .plan import make_plan
from .transforms.base import Step, Transform


class Fused(Transform):
    _is_plain_chain = True

    def __init__(self, transform: Step, options: Options) -> None:
        self.transforms = (transform,)
        self._options = options
        self._plan = make_plan(transform)

    def __call__(self, image: Any) -> Any:
        value = open_source(image, self._options)
        if kernel.MISSING:
            return self.transforms[0](as_written(value))
        return self._plan(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.transforms[0], self._options)

    def __repr__(self) -> str:
        return f"fuse({'; '.join(map(str, self._plan.stages))})"


class FusedUpright(Fused):
    """No plain chain: a plan that took this apart into its steps would lose the turning."""


def fuse(transform: Step, *, exif_orientation: bool = False, reduced_decode: bool = False) -> Step:
    """`transform` as one native callable that takes a path, bytes, a PIL image or a uint8 array.

    A file is decoded as RGB, and an array counts as the PIL image that it would make. Random
    parameters come from torch's generator exactly as `transform` would draw them. Steps that the
    kernel lacks run as written; printing the result shows which. The settings are read now, so
    fuse again after changing them.

    `exif_orientation` first turns a file or a PIL image upright as its metadata says.
    `reduced_decode` decodes a large JPEG at 1/2, 1/4 or 1/8 of its size where `transform` shrinks
    it anyway, which is faster and changes pixels slightly.
    """
    if not callable(transform):
        raise TypeError(f"transform must be callable, got {type(transform).__name__}")
    kernel.warn_if_missing()
    kind = FusedUpright if exif_orientation else Fused
    return kind(transform, Options(exif_orientation, reduced_decode))
