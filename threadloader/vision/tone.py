"""What a chain of per-value steps makes of each of the 256 levels.

The user's own transforms are run once on a ramp of all levels. The kernel looks every pixel up in
the result, so its values are theirs to the last bit, in any dtype.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from PIL import Image

from .transforms.base import Step
from .translation import NotNative

_LEVELS = np.arange(256, dtype=np.uint8)
IDENTITY_TABLE = np.tile(_LEVELS, (3, 1))


@dataclass(frozen=True, eq=False)
class Tone:
    channels: int
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> "Tone":
        tone = Tone(self.channels, (*self.steps, step))
        try:
            ramp = tone._ramp
        except Exception as error:
            raise NotNative(f"it fails here: {error}") from None
        if isinstance(ramp, torch.Tensor) and (
            ramp.shape != (self.channels, 2, 256)
            or not torch.equal(ramp[:, 0], ramp[:, 1])
            or ramp.requires_grad
            or ramp.is_complex()
        ):
            raise NotNative("it does not map each level to one plain value")
        return tone

    @cached_property
    def _ramp(self) -> Image.Image | torch.Tensor:
        ramp = Image.fromarray(np.tile(_LEVELS, (2, 1))).convert(
            "RGB" if self.channels > 1 else "L"
        )
        for step in self.steps:
            ramp = step(ramp)
        return ramp

    @cached_property
    def makes_tensor(self) -> bool:
        return bool(self.steps) and isinstance(self._ramp, torch.Tensor)

    @cached_property
    def values(self) -> torch.Tensor:
        """Shape (channels, 256)."""
        assert isinstance(self._ramp, torch.Tensor)
        return self._ramp.as_subclass(torch.Tensor)[:, 0].cpu().contiguous()

    @cached_property
    def table(self) -> np.ndarray:
        """The values for the kernel: shape (3, 256), as integers of their width."""
        if not self.makes_tensor:
            return IDENTITY_TABLE
        raw = self.values.expand(3, 256).contiguous().view(torch.uint8).numpy()
        return raw.view(f"u{self.values.element_size()}")

    def as_tensor(self, raw: np.ndarray) -> torch.Tensor:
        """Looked-up values as the dtype that they stand for."""
        return torch.from_numpy(raw.view(f"i{raw.itemsize}")).view(self.values.dtype)

    def as_sample(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives a tensor the subclass that the steps would have given it."""
        kind = type(self._ramp)
        return tensor.as_subclass(kind) if issubclass(kind, torch.Tensor) else tensor

    def is_identity(self) -> bool:
        return self.values.dtype == torch.uint8 and np.array_equal(self.table, IDENTITY_TABLE)

    def is_linear(self) -> bool:
        """Whether averaging pixels before these steps is as good as averaging after them."""
        if self.values.dtype not in (torch.float32, torch.float64):
            return False
        gaps = np.diff(self.values.numpy())
        return np.allclose(gaps, gaps[:, :1], rtol=1e-2, atol=0)
