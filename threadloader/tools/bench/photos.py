"""Generated JPEG files that cost as much to decode as ImageNet's.

Decoding time follows pixel count, chroma subsampling and bytes per pixel, so those are matched:
0.2 megapixels and 110 KB on average, three quarters 4:4:4. Smooth images would flatter any loader.
"""

from pathlib import Path

import numpy as np
from PIL import Image

_CLASSES = 10
_TEXTURE_SIDE = 1024

# (width, height): share of the photos
_SIZES = {
    (500, 375): 0.35,
    (500, 333): 0.22,
    (375, 500): 0.13,
    (333, 500): 0.07,
    (500, 500): 0.05,
    (300, 225): 0.07,
    (640, 480): 0.08,
    (1024, 768): 0.03,
}
# (mode, subsampling, quality): share of the photos
_ENCODINGS = {
    ("RGB", "4:4:4", 96): 0.66,
    ("RGB", "4:4:4", 80): 0.10,
    ("RGB", "4:2:2", 90): 0.02,
    ("RGB", "4:2:0", 80): 0.20,
    ("L", "4:4:4", 90): 0.02,
}

# Amplitudes in levels of 255, fitted to the real photos' bytes per pixel.
_LUMA_CONTRAST = 45
_CHROMA_CONTRAST = 8.5
_SPECTRUM_SLOPE = 1.32


def write_photos(folder: Path, count: int) -> None:
    """Write `count` photos into class folders; the same ones every time."""
    rng = np.random.default_rng(0)
    texture = _texture(rng)
    sizes = _in_proportion(_SIZES, count, rng)
    encodings = _in_proportion(_ENCODINGS, count, rng)
    for index, (size, encoding) in enumerate(zip(sizes, encodings, strict=True)):
        mode, subsampling, quality = encoding
        path = folder / f"class{index % _CLASSES}" / f"{index:05}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo = _cut_photo(texture, size, rng).convert(mode)
        photo.save(path, quality=quality, subsampling=subsampling)


def _in_proportion(shares: dict, count: int, rng: np.random.Generator) -> list:
    """Shuffled choices in exactly their shares, which random draws would only come near."""
    choices = list(shares)
    picks = np.searchsorted(np.cumsum(list(shares.values())), (np.arange(count) + 0.5) / count)
    return [choices[pick] for pick in rng.permutation(picks)]


def _texture(rng: np.random.Generator) -> np.ndarray:
    """YCbCr noise around zero whose amplitude falls with frequency, as in natural scenes."""
    side = _TEXTURE_SIDE
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    frequency[0, 0] = np.inf
    white = np.fft.rfft2(rng.standard_normal((3, side, side)))
    planes = np.fft.irfft2(white / frequency**_SPECTRUM_SLOPE)
    planes /= planes.std(axis=(1, 2), keepdims=True)
    contrast = [_LUMA_CONTRAST, _CHROMA_CONTRAST, _CHROMA_CONTRAST]
    return np.ascontiguousarray(planes.transpose(1, 2, 0) * contrast, dtype=np.float32)


def _cut_photo(texture: np.ndarray, size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    width, height = size
    top, left = rng.integers(_TEXTURE_SIDE - height + 1), rng.integers(_TEXTURE_SIDE - width + 1)
    busyness = rng.uniform(0.4, 1.6)
    pixels = texture[top : top + height, left : left + width] * busyness + 128
    return Image.frombytes("YCbCr", size, pixels.clip(0, 255).astype(np.uint8).tobytes())
