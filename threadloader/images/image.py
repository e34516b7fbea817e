"""The deferred image: a source and the operations that the kernel is yet to run on it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ..transforms.operations import Size
from . import decoding, kernel
from .local import deferring, local
from .program import (
    INSTRUCTION_BYTES,
    LUMA,
    MAX_INSTRUCTIONS,
    Opcode,
    decode,
    encode,
    encode_colour,
    pillow_rounding,
)

_MIRROR, _FLIP = encode(Opcode.FLIP, False), encode(Opcode.FLIP, True)
_TRANSPOSE = encode(Opcode.TRANSPOSE)
# By Image.Transpose.
_TURNS = [
    *([_MIRROR], [_FLIP], [_TRANSPOSE, _FLIP], [_MIRROR, _FLIP]),
    *([_FLIP, _TRANSPOSE], [_TRANSPOSE], [_MIRROR, _FLIP, _TRANSPOSE]),
]
_GREY = encode(Opcode.GREY, 0, *LUMA)
_MOST_FACTOR = 1e6  # a greater one moves no level further
_WARP_REACH = 1 << 14  # Pillow's nearest warp changes its arithmetic at twice this
_MOST_VIEWS = 64
_MOST_PROGRAM_BYTES = MAX_INSTRUCTIONS * INSTRUCTION_BYTES


class DeferredImage:
    """An image whose pixels are made on demand. Its operations give new images.

    It is RGB or grey. Mode P is grey to the kernel, and RGBA is a PNG that has no operations.

    Each image but the first of a chain has a parent and an instruction. One that is rendered
    twice, itself or through its descendants, keeps its pixels from then on.
    """

    __slots__ = (
        *("mode", "size", "info", "source", "options", "palette"),
        *("_parent", "_instruction", "_length", "_uses"),
    )

    def __init__(
        self,
        source: Any,  # a kernel.Source, a loaded PIL image, or None for one that has a parent
        size: Size,
        mode: str = "RGB",
        options: kernel.Options = kernel.CHECKED,
        info: Any = None,
    ) -> None:
        self.source = source
        self.size = size
        self.mode = mode  # to the kernel, a grey image has three equal channels
        self.options = options
        self.info = info  # PIL's, the bytes of a file that has it, or None
        self.palette: Any = None  # for mode P: one pixel of Pillow's memory, which holds it
        self._parent: DeferredImage | None = None
        self._instruction = b""
        self._length = self._uses = 0

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> "DeferredImage":
        """Wraps an array without copying it. The caller must not change it afterwards."""
        return cls(pixels, (pixels.shape[1], pixels.shape[0]), "RGB" if pixels.ndim == 3 else "L")

    @classmethod
    def copy_of(cls, image: Image.Image, part: Sequence[int] = ()) -> "DeferredImage":
        """Copies a loaded RGB or grey PIL image, or its left, top, width and height in `part`."""
        left, top, width, height = part or (0, 0, *image.size)
        pixels = np.empty((height, width, 4)[: 2 + (image.mode == "RGB")], np.uint8)
        place = -left, -top, image.width - left, image.height - top
        _core_on(pixels, image.mode).paste(image.im, place)  # without the GIL
        return cls.of_pixels(pixels)

    @property
    def width(self) -> int:
        return self.size[0]

    @property
    def height(self) -> int:
        return self.size[1]

    def then(self, instructions: bytes, size: Size | None = None) -> "DeferredImage":
        """This image after more instructions."""
        if self._length + len(instructions) > _MOST_PROGRAM_BYTES:
            self._keep_pixels()
        image = DeferredImage(None, size or self.size, self.mode, self.options, self.info)
        image._parent, image._instruction, image.palette = self, instructions, self.palette
        image._length = self._length + len(instructions)
        return image

    def copy(self) -> "DeferredImage":
        """Returns a copy that shares the pixels, to be given another mode or info."""
        return self.then(b"")

    def convert(self, mode: str) -> "DeferredImage":
        if self.mode == "P":  # to RGB
            # Versions of Pillow differ in the colours beyond a short palette's end, so it is asked.
            ramp = self.palette.crop((0, 0, 256, 1))
            ramp.putdata(bytes(range(256)))
            colours = ramp.convert("RGB")
            table = b"".join(bytes(colours.getband(band)) for band in range(3))
            image = self.then(encode(Opcode.TABLE) + table)
        elif self.mode == "RGBA":  # to RGB. Pixels that are kept lack alpha, so none is shared.
            image = DeferredImage(self.source, self.size)
        else:
            image = self.then(_GREY) if (self.mode, mode) == ("RGB", "L") else self.copy()
        image.mode = mode
        return image

    def transpose(self, method: int) -> "DeferredImage":
        turns = _TURNS[method]
        size = self.size[::-1] if _TRANSPOSE in turns else self.size
        return self.then(b"".join(turns), size)

    def resize(self, size: Size, resample: int, box: Sequence[float] = ()) -> "DeferredImage":
        instruction = encode(Opcode.RESIZE, *size, resample, pillow_rounding(), *box)
        return self.then(instruction, size)

    def point(self, table: bytes) -> "DeferredImage":
        """Maps each level through `table`, which has 256 levels for each channel."""
        return self.then(encode(Opcode.TABLE) + table * (3 // len(self.mode)))

    def blur(self, radius: float, is_gaussian: bool) -> "DeferredImage":
        return self.then(encode(Opcode.BLUR, radius, is_gaussian))

    def turn_hue(self, steps: int) -> "DeferredImage":
        return self.then(encode(Opcode.HUE, steps))

    def autocontrast(self) -> "DeferredImage":
        return self.then(encode(Opcode.AUTOCONTRAST))

    def equalize(self) -> "DeferredImage":
        return self.then(encode(Opcode.EQUALIZE))

    def enhance(self, code: Opcode, factor: float) -> "DeferredImage":
        """Applies the ImageEnhance operation that the opcode names."""
        factor = max(min(factor, _MOST_FACTOR), -_MOST_FACTOR)
        return self.then(encode(code, factor, *LUMA))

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
        return self.then(encode(Opcode.WARP, *matrix, *size, resample, fill), size)

    def with_pixels(self, pixels: np.ndarray) -> "DeferredImage":
        """Returns this image with other pixels, which a step outside the kernel has made."""
        image = DeferredImage.of_pixels(pixels)
        image.info = self.info
        return image

    def detached(self) -> "DeferredImage":
        """For a chain that starts at a PIL image, which may be edited: copies what it needs."""
        source, program = self.flatten()
        if not isinstance(source, Image.Image):
            return self
        code, numbers = decode(program) if program else (None, [])
        part = [*map(int, numbers[:4])] if code is Opcode.CROP else []
        start, program = (
            DeferredImage.copy_of(source, part),
            program[INSTRUCTION_BYTES * bool(part) :],
        )
        local.recent_bytes += start.held_bytes()
        image = start.then(program, self.size)
        image.mode, image.info = self.mode, self.info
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
        return max(most, source.nbytes if hasattr(source, "nbytes") else len(source))

    def as_source(self) -> kernel.Source:
        """A source that has this image's pixels without any program."""
        if self._length:
            self._keep_pixels()
        return self.flatten()[0]

    def flatten(self) -> tuple[Any, bytes]:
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
        if self.mode == "RGBA":
            return self.source.to_array()
        return self.render(np.empty((self.height, self.width, len(self.mode)), np.uint8), True)

    def to_core(self) -> Any:
        """Renders into Pillow's own kind of image memory."""
        pixels = self.to_array() if self.mode == "RGBA" else self.render(self._empty(), True)
        if self.mode != "P":
            return _core_on(pixels, self.mode).copy()
        core = self.palette.crop((0, 0, *self.size))
        core.paste(_core_on(pixels, "P"), (0, 0, *self.size))
        return core

    def to_pil(self) -> Image.Image:
        return self.wrap(self.to_core())

    def wrap(self, core: Any) -> Image.Image:
        """A PIL image around `core`, with this one's info, which a later step may read."""
        blank = Image.Image()
        blank.info = self.info or {} if is_parsed(self.info) else decoding.metadata(self.info)
        return blank._new(core)

    def _empty(self) -> np.ndarray:
        return np.empty((self.height, self.width, 4 if self.mode == "RGB" else 1), np.uint8)

    def _render(self, out: np.ndarray, channels_last: bool, table: np.ndarray) -> np.ndarray:
        source, program = self.flatten()
        if isinstance(source, Image.Image):
            return self.detached()._render(out, channels_last, table)
        if self.options.opened and type(source) is not np.ndarray:
            source, program = self.options.opened.through_cache(source, program, self.options)
        kernel.render((source,), (program,), out, channels_last, table, self.options)
        return out

    def _keep_pixels(self) -> None:
        if not isinstance(self.flatten()[0], np.ndarray) or self._length:
            self.source = self._render(self._empty(), True, kernel.IDENTITY_TABLE)
            self._parent, self._length = None, 0
            local.recent_bytes += self.source.nbytes

    def is_first_use(self) -> bool:
        """Counts a use and returns True, if `source` is all that a rendering need know of."""
        if self._uses or self._parent or self.options is not kernel.CHECKED or local.views:
            return False
        self._uses = 1
        return True

    @staticmethod
    def _is_file(source: Any) -> bool:
        return source is not None and not isinstance(source, np.ndarray | Image.Image)

    def _note_use(self) -> None:
        """Counts a use, so that work which several views have in common is done once."""
        image = self
        while True:
            parent, source = image._parent, image.source
            image._uses += 1
            if image._uses > 1 or source is not None:
                break
            assert parent is not None
            image = parent
        # A view is made before the next is asked for, so the earlier files have to tell.
        is_shared = image._uses > 1 or (local.views and self._is_file(source))
        if image._uses <= 2:
            change = 2 if image._uses == 2 else -1
            local.views = min(max(local.views + change, 0), _MOST_VIEWS)
        # What a reduced decode gives depends on the view.
        if is_shared and not self.options.reduced_decode:
            image._keep_pixels()


def is_parsed(info: Any) -> bool:
    """False for a DeferredImage's info that is still a file's bytes."""
    return info is None or isinstance(info, dict)


def _core_on(pixels: np.ndarray, mode: str) -> Any:
    size = pixels.shape[1], pixels.shape[0]
    return Image.core.map_buffer(pixels, size, "raw", 0, (mode, 0, 1))
