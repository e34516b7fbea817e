"""Transforms that change each value by itself: to a tensor, to another dtype, to another scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from .base import Transform
from .effects.tensors import rescale, white_of


def _channels_first(image: Any) -> torch.Tensor:
    if not isinstance(image, Image.Image | np.ndarray):
        raise TypeError(f"expected a PIL image or a numpy array, got {type(image)}")
    values = np.atleast_3d(np.asarray(image))
    if values.ndim != 3:
        raise ValueError(f"expected an image of 2 or 3 dimensions, got shape {values.shape}")
    return torch.from_numpy(values.transpose(2, 0, 1).copy())


class PILToTensor(Transform):
    """A PIL image as a tensor of shape (C, H, W), with its values as they are."""

    def __call__(self, image: Image.Image) -> torch.Tensor:
        if not isinstance(image, Image.Image):
            raise TypeError(f"expected a PIL image, got {type(image)}")
        return _channels_first(image)


class ToImage(Transform):
    """Like PILToTensor, but also takes arrays and tensors. The result is a plain tensor."""

    def __call__(self, image: Any) -> torch.Tensor:
        if isinstance(image, torch.Tensor):
            return image.unsqueeze(0) if image.ndim == 2 else image
        return _channels_first(image)


class ToTensor(Transform):
    """A PIL image or an (H, W, C) array as a (C, H, W) tensor; bytes become floats from 0 to 1."""

    def __call__(self, image: Any) -> torch.Tensor:
        is_bilevel = isinstance(image, Image.Image) and image.mode == "1"
        tensor = _channels_first(image.convert("L") if is_bilevel else image)
        return rescale(tensor, torch.get_default_dtype()) if tensor.dtype == torch.uint8 else tensor


class ConvertImageDtype(Transform):
    """Changes the dtype and scales the values to its range."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        if not isinstance(image, torch.Tensor):
            raise TypeError(f"expected a tensor, got {type(image)}")
        return rescale(image, self.dtype)


class ToDtype(Transform):
    """Changes the dtype of a tensor, and with `scale` its range. Anything else passes through."""

    def __init__(self, dtype: torch.dtype, scale: bool = False) -> None:
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"dtype must be a torch.dtype, got {dtype!r}")
        self.dtype = dtype
        self.scale = scale

    def __call__(self, image: Any) -> Any:
        if not isinstance(image, torch.Tensor):
            return image
        if self.scale and self.dtype.is_floating_point and not image.is_floating_point():
            return image.to(self.dtype) * (1 / white_of(image.dtype))  # v2 multiplies, v1 divides
        return rescale(image, self.dtype) if self.scale else image.to(self.dtype)


class Normalize(Transform):
    """(value - mean) / std for each channel of a float tensor."""

    def __init__(
        self, mean: Sequence[float] | float, std: Sequence[float] | float, inplace: bool = False
    ) -> None:
        self.mean = mean
        self.std = std
        self.inplace = inplace

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        if not isinstance(image, torch.Tensor) or not image.is_floating_point():
            found = image.dtype if isinstance(image, torch.Tensor) else type(image)
            raise TypeError(f"Normalize takes a float tensor, got {found}; put ToTensor before it")
        if image.ndim < 3:
            raise ValueError(f"expected a shape of (..., C, H, W), got {tuple(image.shape)}")
        mean, std = (
            torch.as_tensor(values, dtype=image.dtype, device=image.device).view(-1, 1, 1)
            for values in (self.mean, self.std)
        )
        if not std.all():
            raise ValueError(f"std={self.std!r} has a zero")
        return (image if self.inplace else image.clone()).sub_(mean).div_(std)
