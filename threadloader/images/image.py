"""The deferred image: a source and the operations that the kernel is yet to run on it."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ..cache.files import read_through_cache
from ..cache.pixels import OpenedJpeg
from . import decoding, kernel
from .local import BY_KERNEL, PIXEL_BYTES, RAN, deferring, local
from .program import LUMA, MAX_INSTRUCTIONS, Opcode, Size, encode, encode_colour, pillow_pass_order

UNKNOWN_SIZE = (0, 0)  # of a source whose size only the kernel will find out

_MIRROR, _FLIP = encode(Opcode.FLIP, False, 1), encode(Opcode.FLIP, True, 1)
_TRANSPOSE = encode(Opcode.TRANSPOSE)
# By Image.Transpose.
_TURNS = [
    *([_MIRROR], [_FLIP], [_TRANSPOSE, _FLIP], [_MIRROR, _FLIP]),
    *([_FLIP, _TRANSPOSE], [_TRANSPOSE], [_MIRROR, _FLIP, _TRANSPOSE]),
]
_GREY = encode(Opcode.SATURATION, 0, *LUMA)
_MOST_FACTOR = 1e6  # a greater one moves no level further
_WARP_REACH = 1 << 14  # Pillow's nearest warp changes its arithmetic at twice this
_MOST_VIEWS = 64
_DEFAULTS = kernel.Options()


class DeferredImage:
    """An RGB or grey image whose pixels are made on demand. Its operations give new images.

    Each image but the first of a chain has a parent and an instruction. One that is rendered
    twice, itself or through its descendants, keeps its pixels from then on.
    """

    __slots__ = (
        *("mode", "size", "info", "table", "source", "options"),
        *("_parent", "_instruction", "_name", "_length", "_uses"),
    )

    def __init__(
        self,
        source: kernel.Source | None,
        size: Size,
        mode: str = "RGB",
        options: kernel.Options = _DEFAULTS,
        info: Any = None,
    ) -> None:
        self.source = source
        self.size = size
        self.mode = mode  # to the kernel, a grey image has three equal channels
        self.options = options
        self.info = info  # PIL's, the bytes of a file that has it, or None
        self.table: Any = None  # a LookupTable, if this stands for the tensor that it makes
        self._parent: DeferredImage | None = None
        self._instruction, self._name = b"", ""
        self._length = self._uses = 0

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> "DeferredImage":
        """Wraps an array without copying it. The caller must not change it afterwards."""
        return cls(pixels, (pixels.shape[1], pixels.shape[0]), "RGB" if pixels.ndim == 3 else "L")

    @classmethod
    def copy_of(cls, image: Image.Image) -> "DeferredImage":
        """Copies a loaded RGB or grey PIL image, which Pillow does without the GIL."""
        pixels = np.empty((image.height, image.width, 4)[: 2 + (image.mode == "RGB")], np.uint8)
        _core_on(pixels, image.mode).paste(image.im, (0, 0, *image.size))
        return cls.of_pixels(pixels)

    @property
    def width(self) -> int:
        return self.size[0]

    @property
    def height(self) -> int:
        return self.size[1]

    def then(
        self, name: str, instruction: bytes, size: Size | None = None, count: int = 1
    ) -> "DeferredImage":
        """This image after `count` more instructions. `name` is what explain() calls them."""
        if self._length + count > MAX_INSTRUCTIONS:
            self._keep_pixels()
        image = DeferredImage(None, size or self.size, self.mode, self.options, self.info)
        image._parent, image._instruction, image._name = self, instruction, name
        image._length, image.table = self._length + count, self.table
        return image

    def copy(self) -> "DeferredImage":
        """Returns a copy that shares the pixels, to be given another mode, info or table."""
        return self.then("", b"", count=0)

    def convert(self, mode: str) -> "DeferredImage":
        image = self.then("grey", _GREY) if (self.mode, mode) == ("RGB", "L") else self.copy()
        image.mode = mode
        return image

    def transpose(self, method: int) -> "DeferredImage":
        turns = _TURNS[method]
        size = self.size[::-1] if _TRANSPOSE in turns else self.size
        return self.then("transpose", b"".join(turns), size, len(turns))

    def resize(self, size: Size, resample: int, box: Sequence[float] = ()) -> "DeferredImage":
        instruction = encode(Opcode.RESIZE, *size, resample, pillow_pass_order(), *box)
        return self.then("resize", instruction, size)

    def point(self, table: bytes) -> "DeferredImage":
        """Maps each level through `table`, which has 256 levels for each channel."""
        return self.then("point", encode(Opcode.TABLE) + table * (3 // len(self.mode)))

    def blur(self, radius: float, is_gaussian: bool) -> "DeferredImage":
        return self.then("blur", encode(Opcode.BLUR, radius, is_gaussian))

    def turn_hue(self, steps: int) -> "DeferredImage":
        return self.then("hue", encode(Opcode.HUE, steps))

    def autocontrast(self) -> "DeferredImage":
        return self.then("autocontrast", encode(Opcode.AUTOCONTRAST))

    def equalize(self) -> "DeferredImage":
        return self.then("equalize", encode(Opcode.EQUALIZE))

    def enhance(self, code: Opcode, factor: float) -> "DeferredImage":
        """Applies the ImageEnhance operation that the opcode names."""
        factor = max(min(factor, _MOST_FACTOR), -_MOST_FACTOR)
        return self.then("enhance", encode(code, factor, *LUMA))

    def transform(
        self, size: Size, method: Any, matrix: Sequence[float], resample: Any, fillcolor: Any
    ) -> "DeferredImage":
        """Pillow's AFFINE transform. `fillcolor` is a level for each channel."""
        (xx, xy, x0, yx, yy, y0), (width, height) = matrix, size
        reach = (abs(xx) + abs(yx)) * width + (abs(xy) + abs(yy)) * height + abs(x0) + abs(y0)
        if not reach < _WARP_REACH:
            with deferring(False):
                warped = self.to_pil().transform(size, method, matrix, resample, 1, fillcolor)
            return self.with_pixels(np.asarray(warped))
        fill = encode_colour(*fillcolor if self.mode == "RGB" else [fillcolor] * 3)
        return self.then("warp", encode(Opcode.WARP, *matrix, *size, resample, fill), size)

    def with_pixels(self, pixels: np.ndarray) -> "DeferredImage":
        """Returns this image with other pixels, which a step outside the kernel has made."""
        image = DeferredImage.of_pixels(pixels)
        image.info, image.table = self.info, self.table
        return image

    def is_copy_of(self, other: "DeferredImage") -> bool:
        """Whether it is certain, without rendering either, that the two have equal pixels."""
        (mine, program), (theirs, other_program) = self.flatten(), other.flatten()
        are_arrays = type(mine) is type(theirs) is np.ndarray
        return program == other_program and (
            mine is theirs or are_arrays and np.array_equal(mine, theirs)
        )

    def held_bytes(self) -> int:
        """The memory that this image keeps alive, or will once a shared step keeps its pixels."""
        image, most = self, 0
        while (parent := image._parent, source := image.source)[1] is None:
            assert parent is not None
            image, most = parent, max(most, 4 * parent.width * parent.height)
        assert source is not None
        return max(most, source.nbytes if isinstance(source, np.ndarray) else len(source))

    def flatten(self) -> tuple[kernel.Source, bytes]:
        """Returns the nearest source, and the program that makes this image from it."""
        image, instructions = self, []
        # In this order, since another thread may give an image a source and drop its parent.
        while (parent := image._parent, source := image.source)[1] is None:
            assert parent is not None
            instructions.append(image._instruction)
            image = parent
        assert source is not None
        return source, b"".join(reversed(instructions))

    def render(
        self, out: np.ndarray, channels_last: bool, table: np.ndarray = kernel.IDENTITY_TABLE
    ) -> np.ndarray:
        """Fills `out`, which is contiguous and of shape (C, H, W) or (H, W, C), and returns it."""
        self._note_use()
        return self._render(out, channels_last, table)

    def to_array(self) -> np.ndarray:
        """Renders into a new array of shape (H, W, C)."""
        return self.render(np.empty((self.height, self.width, len(self.mode)), np.uint8), True)

    def to_core(self) -> Any:
        """Renders into Pillow's own kind of image memory."""
        return _core_on(self.render(self._empty(), True), self.mode).copy()

    def to_pil(self) -> Image.Image:
        return self.wrap(self.to_core())

    def wrap(self, core: Any) -> Image.Image:
        """A PIL image around `core`, with this one's info, which a later step may read."""
        blank = Image.Image()
        blank.info = decoding.metadata(self.info) if type(self.info) is bytes else self.info or {}
        return blank._new(core)

    def _empty(self) -> np.ndarray:
        return np.empty((self.height, self.width, 4 if self.mode == "RGB" else 1), np.uint8)

    def _render(self, out: np.ndarray, channels_last: bool, table: np.ndarray) -> np.ndarray:
        source, program = self.flatten()
        if self.options.opened and type(source) is bytes:
            source, program = self.options.opened.through_cache(source, program, self.options)
        failed = kernel.render((source,), (program,), out[None], channels_last, table, self.options)
        if failed:
            raise failed[0][1]
        return out

    def _keep_pixels(self) -> None:
        if not isinstance(self.flatten()[0], np.ndarray) or self._length:
            self.source = self._render(self._empty(), True, kernel.IDENTITY_TABLE)
            self._parent, self._length = None, 0
            local.recent_bytes += self.source.nbytes

    def _note_use(self) -> None:
        """Counts a use, so that work which several views have in common is done once."""
        image, report = self, local.report
        while True:
            parent, source = image._parent, image.source
            image._uses += 1
            if image._uses > 1 or source is not None:
                break
            assert parent is not None
            report[RAN, image._name] += 1
            image = parent
        # A view is made before the next is asked for, so the earlier files have to tell.
        is_shared = image._uses > 1 or (local.views and type(source) is bytes)
        if image._uses <= 2:
            change = 2 if image._uses == 2 else -1
            local.views = min(max(local.views + change, 0), _MOST_VIEWS)
        # What a reduced decode gives depends on the view.
        if is_shared and image.size != UNKNOWN_SIZE and not self.options.reduced_decode:
            image._keep_pixels()


def _core_on(pixels: np.ndarray, mode: str) -> Any:
    size = pixels.shape[1], pixels.shape[0]
    return Image.core.map_buffer(pixels, size, "raw", 0, (mode, 0, 1))


def open_image(source: Any, settings: decoding.Options, name: str | None = None) -> Any:
    """A path, bytes or an array as a deferred or a PIL image. Anything else passes through."""
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        name = name or path
        source = read_through_cache(path) or decoding.read(path, name)
    if isinstance(source, bytes | bytearray | memoryview):
        return _open_file(bytes(source), settings, name or f"an image of {len(source)} bytes")
    if settings.exif_orientation and isinstance(source, Image.Image):
        return decoding.upright(source)
    if not isinstance(source, np.ndarray):
        return source
    channels = source.shape[2:]
    if source.dtype != np.uint8 or source.ndim < 2 or channels not in ((), (1,), (3,), (4,)):
        raise TypeError(
            "an image array must be uint8 of shape (H, W) or (H, W, C) with 1, 3 or 4 channels, "
            f"got {source.dtype} of shape {source.shape}"
        )
    if channels == (3,) and not kernel.MISSING:
        return DeferredImage.of_pixels(source)
    return Image.fromarray(source[..., 0] if channels == (1,) else source)


def _open_file(data: bytes, settings: decoding.Options, name: str) -> Any:
    if kernel.MISSING or not (size := kernel.jpeg_size(data)):
        return decoding.decode(data, name, settings.exif_orientation)
    local.report[BY_KERNEL] += 1
    local.report[PIXEL_BYTES] += 3 * size[0] * size[1]
    opened = local.cache and OpenedJpeg(data, size, settings.reduced_decode)
    options = kernel.Options(lambda _: name, settings.reduced_decode, opened=opened)
    image = DeferredImage(data, size, "RGB", options, info=data)
    if not settings.exif_orientation:
        return image
    turn, image.info = decoding.jpeg_turn(data, name)
    return image if turn is None else image.transpose(turn)
