"""Lookup tables: what conversions such as ToTensor and Normalize make of each of the 256 levels.

The user's own transforms are run once on a ramp of all levels. The kernel looks every pixel up in
the result, so its values are theirs to the last bit, in any dtype.
"""

from typing import Any

import numpy as np
import torch
from PIL import Image

from ..transforms.base import Step
from . import kernel
from .image import DeferredImage
from .kernel import IDENTITY_TABLE
from .local import deferring, local
from .recognise import NotNative

_IN_NUMPY = {torch.uint8: "u1", torch.float16: "f2", torch.float32: "f4", torch.float64: "f8"}
_RAMPS = {"L": Image.fromarray(IDENTITY_TABLE[:2].copy())}
_RAMPS["RGB"] = _RAMPS["L"].convert("RGB")


def ramp(mode: str) -> Image.Image:
    """Returns an image of two rows that hold all 256 levels. It is shared: do not edit it."""
    return _RAMPS[mode]


class LookupTable:
    def __init__(self, result: torch.Tensor, mode: str) -> None:
        """`result` is what the conversions made of `ramp(mode)`. Tensors get its layout too."""
        plain = result.as_subclass(torch.Tensor)
        if (
            plain.shape != (len(mode), 2, 256)
            or not torch.equal(plain[:, 0], plain[:, 1])
            or plain.requires_grad
            or plain.is_complex()
        ):
            raise NotNative("it does not map each level to one plain value")
        self._result, self._channels = result, len(mode)
        self.channels_last = plain.stride(0) == 1
        self.values = plain[:, 0].cpu().contiguous()  # shape (channels, 256)
        raw = self.values.expand(3, 256).contiguous().view(torch.uint8).numpy()
        self.raw = raw.view(f"u{self.values.element_size()}")  # for the kernel
        self._dtype = np.dtype(_IN_NUMPY.get(result.dtype, f"i{self.raw.itemsize}"))
        self._is_plain = type(result) is torch.Tensor and result.dtype in _IN_NUMPY

    @classmethod
    def after(cls, step: Step, table: "LookupTable | None", mode: str) -> "LookupTable | None":
        """Returns the table for `step` applied after `table`, which is None for a PIL image.

        Returns None if the step leaves a PIL image.
        """
        try:
            with deferring(False):
                result = step(ramp(mode) if table is None else table._result.clone())
        except Exception as error:
            why = "it takes a tensor" if table is None else f"it fails here: {error}"
            raise NotNative(why) from None
        return cls(result, mode) if isinstance(result, torch.Tensor) else None

    def render(self, image: DeferredImage) -> torch.Tensor:
        """The tensor that the conversions would make of the image."""
        return self.render_program(image, None, image.size)

    def render_program(self, source: Any, program: bytes | None, size: Any) -> torch.Tensor:
        """The same for a source and its program, or else for a DeferredImage."""
        (width, height), channels, is_last = size, self._channels, self.channels_last
        shape = (height, width, channels) if is_last else (channels, height, width)
        out = local.empty(shape, self._dtype)
        if program is None:
            source.render(out, is_last, self.raw)
        else:
            kernel.render((source,), (program,), out, is_last, self.raw)
        tensor = torch.from_numpy(out.transpose(2, 0, 1) if is_last else out)
        return tensor if self._is_plain else self.as_sample(tensor.view(self.values.dtype))

    def render_stack(self, images: list[DeferredImage]) -> torch.Tensor:
        """Those of images of one size, stacked."""
        shape = self._channels, *images[0].size[::-1]
        if len(images) == 1:  # which may then be a row of the batch
            out = local.empty(shape, self._dtype)[None]
        else:
            out = local.empty((len(images), *shape), self._dtype)
        for image, row in zip(images, out, strict=True):
            image.render(row, False, self.raw)
        stack = torch.from_numpy(out.reshape(len(images), *shape))
        return stack if self._is_plain else stack.view(self.values.dtype)

    def as_tensor(self, raw: np.ndarray) -> torch.Tensor:
        """Looked-up values as the dtype that they stand for."""
        return torch.from_numpy(raw.view(f"i{raw.itemsize}")).view(self.values.dtype)

    def as_sample(self, tensor: torch.Tensor) -> Any:
        """Gives a tensor the subclass that the conversions would have given it."""
        kind = type(self._result)
        return tensor if kind is torch.Tensor else tensor.as_subclass(kind)

    def is_identity(self) -> bool:
        return self.values.dtype == torch.uint8 and np.array_equal(self.raw, IDENTITY_TABLE)

    def is_linear(self) -> bool:
        """Whether averaging pixels before the conversions is as good as averaging after them."""
        if self.values.dtype not in (torch.float32, torch.float64):
            return False
        gaps = np.diff(self.values.numpy())
        return np.allclose(gaps, gaps[:, :1], rtol=1e-2, atol=0)
