"""Carries out an effect on a tensor of shape (..., C, H, W), on any device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..operations import InterpolationMode, Size, levels_of, size_of
from . import kinds

LUMA_WEIGHTS = (0.2989, 0.587, 0.114)


def apply(effect: kinds.Effect, image: Tensor) -> Tensor:
    match effect:
        case kinds.Warp():
            return _warp(image, effect)
        case kinds.Blur(size, sigma):
            return _blur(image, size, sigma)
        case kinds.Erase(rows, columns, values):
            erased = image.clone()
            erased[..., rows, columns] = values
            return erased
    if image.shape[-3] not in (1, 3):
        raise TypeError(f"expected an image of 1 or 3 channels, got shape {tuple(image.shape)}")
    return _recolour(effect, image)


def _recolour(effect: kinds.Effect, image: Tensor) -> Tensor:
    white = white_of(image.dtype)
    match effect:
        case kinds.Brightness(factor):
            return _blend(image, 0, factor)
        case kinds.Contrast(factor):
            return _blend(image, _as_float(_luma(image)).mean((-2, -1), keepdim=True), factor)
        case kinds.Saturation(factor):
            return image if image.shape[-3] == 1 else _blend(image, _luma(image), factor)
        case kinds.Sharpness(factor):
            return image if min(size_of(image)) < 3 else _blend(image, _smooth(image), factor)
        case kinds.Hue(turns):
            return image if image.shape[-3] == 1 else _turn_hue(image, turns)
        case kinds.Gray(channels):
            return _luma(image).repeat_interleave(channels, -3)
        case kinds.Posterize(bits) if image.is_floating_point():
            return (image * 2**bits).floor().clamp(0, 2**bits - 1) / 2**bits
        case kinds.Posterize():
            return rescale(rescale(image, torch.uint8) & effect.mask, image.dtype)
        case kinds.Solarize(threshold, in_levels):
            threshold = threshold * (white / 255) if in_levels else threshold
            if threshold > white:
                raise TypeError(f"threshold={threshold} is above {white}, white in {image.dtype}")
            return torch.where(image >= threshold, white - image, image)
        case kinds.Invert():
            return white - image
        case kinds.AutoContrast():
            return _stretch(image)
        case kinds.Equalize():
            planes = rescale(image, torch.uint8).flatten(0, -3)
            return rescale(torch.stack([*map(_equalize, planes)]).view(image.shape), image.dtype)
    raise TypeError(f"unknown effect {effect!r}")


def white_of(dtype: torch.dtype) -> int:
    return 1 if dtype == torch.bool or dtype.is_floating_point else torch.iinfo(dtype).max


def rescale(image: Tensor, dtype: torch.dtype) -> Tensor:
    if image.dtype == dtype or (image.is_floating_point() and dtype.is_floating_point):
        return image.to(dtype)
    if dtype.is_floating_point:
        return image.to(dtype) / white_of(image.dtype)
    if image.is_floating_point():
        if dtype.itemsize >= max(image.dtype.itemsize, 4):
            raise RuntimeError(f"{image.dtype} is too coarse to be scaled to {dtype}")
        return (image * (white_of(dtype) + 1 - 1e-3)).to(dtype)  # 1.0 must stay below the overflow
    shift = white_of(dtype).bit_length() - white_of(image.dtype).bit_length()
    wide = image.to(torch.int64)
    return (wide << shift if shift > 0 else wide >> -shift).to(dtype)


def _as_float(image: Tensor) -> Tensor:
    return image if image.is_floating_point() else image.float()


def _rounded_like(values: Tensor, image: Tensor) -> Tensor:
    return (values if image.is_floating_point() else values.round()).to(image.dtype)


def _blend(image: Tensor, base: Tensor | int, factor: float) -> Tensor:
    mixed = factor * image + (1 - factor) * base
    return mixed.clamp(0, white_of(image.dtype)).to(image.dtype)


def _luma(image: Tensor) -> Tensor:
    if image.shape[-3] == 1:
        return image
    red, green, blue = (
        w * plane for w, plane in zip(LUMA_WEIGHTS, image.split(1, -3), strict=True)
    )
    return (red + green + blue).to(image.dtype)


def _turn_hue(image: Tensor, turns: float) -> Tensor:
    colours = rescale(image, torch.float32)
    red, green, blue = colours.split(1, -3)
    top = colours.amax(-3, keepdim=True)
    chroma = top - colours.amin(-3, keepdim=True)
    not_red = torch.where(top == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    sixths = torch.where(top == red, green - blue, not_red) / chroma.clamp(min=1e-12) + 6 * turns
    # A channel is at its top within a sixth of its own hue, and falls over the next sixth.
    distances = torch.cat([((sixths - own + 3) % 6 - 3).abs() for own in (0, 2, 4)], -3)
    return rescale(top - chroma * (distances - 1).clamp(0, 1), image.dtype)


def _stretch(image: Tensor) -> Tensor:
    values, white = _as_float(image), white_of(image.dtype)
    low, high = values.amin((-2, -1), keepdim=True), values.amax((-2, -1), keepdim=True)
    stretched = torch.where(high > low, (values - low) * (white / (high - low)), values)
    return stretched.clamp(0, white).to(image.dtype)


def _equalize(plane: Tensor) -> Tensor:
    counts = plane.flatten().bincount()
    step = int(counts[:-1].sum()) // 255
    if not step:
        return plane
    darker = counts.cumsum(0) - counts
    return ((darker + step // 2) // step).clamp(max=255).to(torch.uint8)[plane.long()]


def _filter(values: Tensor, weights: Tensor) -> Tensor:
    """Convolves without padding, so the result is smaller."""
    planes = values.reshape(1, -1, *values.shape[-2:])
    count = planes.shape[1]
    filtered = functional.conv2d(planes, weights.to(values).expand(count, 1, -1, -1), groups=count)
    return filtered.view(*values.shape[:-2], *filtered.shape[-2:])


def _smooth(image: Tensor) -> Tensor:
    weights = torch.tensor([[1, 1, 1], [1, 5, 1], [1, 1, 1]], dtype=torch.float64, device="cpu")
    smooth = image.clone()
    smooth[..., 1:-1, 1:-1] = _rounded_like(_filter(_as_float(image), weights / 13), image)
    return smooth


def require_room_to_blur(kernel_size: Size, size: Size) -> None:
    if any(taps // 2 >= side for taps, side in zip(kernel_size, size, strict=True)):
        raise ValueError(f"kernel_size={kernel_size} is too large for an image of size {size}")


def _blur(image: Tensor, size: Size, sigma: float) -> Tensor:
    require_room_to_blur(size, size_of(image))
    x, y = size[0] // 2, size[1] // 2
    across, down = (
        (torch.arange(-n, n + 1, dtype=torch.float64, device="cpu") / sigma)
        .square()
        .div(-2)
        .softmax(0)
        for n in (x, y)
    )
    planes = functional.pad(_as_float(image).flatten(0, -3), (x, x, y, y), "reflect")
    blurred = _filter(_filter(planes, across[None]), down[:, None])
    return _rounded_like(blurred.view(image.shape), image)


def _expanded(matrix: kinds.Matrix, size: Size) -> Size:
    def extent(per_x: float, per_y: float, offset: float) -> int:
        corners = [per_x * x + per_y * y + offset for x in (0, size[0]) for y in (0, size[1])]
        return math.ceil(max(corners) - 1e-4) - math.floor(min(corners) + 1e-4)

    return extent(*matrix[:3]), extent(*matrix[3:])


def _warp(image: Tensor, warp: kinds.Warp) -> Tensor:
    if warp.interpolation not in (InterpolationMode.NEAREST, InterpolationMode.BILINEAR):
        raise ValueError(f"interpolation={warp.interpolation.value!r} cannot warp a tensor")
    size = width, height = size_of(image)
    matrix = xx, xy, x0, yx, yy, y0 = warp.matrix(size)
    out_width, out_height = _expanded(matrix, size) if getattr(warp, "expand", False) else size
    values = image if image.dtype == torch.float64 else image.float()
    x = torch.arange(out_width).to(values) + (width - out_width + 1) / 2
    y = torch.arange(out_height).to(values)[:, None] + (height - out_height + 1) / 2
    shares = (xx * x + xy * y + x0) / width, (yx * x + yy * y + y0) / height
    grid = torch.stack(shares, -1)[None] * 2 - 1

    def sample(planes: Tensor) -> Tensor:
        batch = planes.reshape(1, -1, height, width)
        taken = functional.grid_sample(batch, grid, warp.interpolation.value, align_corners=False)
        return taken.view(*planes.shape[:-2], out_height, out_width)

    warped = sample(values)
    if warp.fill is not None:
        covered = sample(values.new_ones(height, width))
        fill = values.new_tensor(levels_of(warp.fill, image.shape[-3], float)).view(-1, 1, 1)
        warped = warped * covered + fill * (1 - covered)
    return _rounded_like(warped, image)
