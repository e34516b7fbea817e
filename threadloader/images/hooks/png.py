"""A shortcut for loading a PNG, which leaves it inflated and not yet unfiltered."""

from time import perf_counter
from typing import Any

from PIL import Image

from ...patching import Loss, When, patch
from .. import kernel, pending, png, probes
from ..local import BY_KERNEL, PIXEL_BYTES, deferring, local


@patch(
    "PIL.PngImagePlugin",
    When.IMAGES,
    [],
    needs=["PngImageFile.load_end:_PngImageFile__idat", "PngImageFile._open:im_n_frames"],
    loss=Loss.SPEED,
)
def defer_pngs(_: Any) -> None:
    """`load` of a plain PNG passes over its pixels, and has Pillow read the chunks after them."""


def can_defer(file: Any) -> bool:
    is_pillows = (type(file).__module__, file.format) == (defer_pngs.module, "PNG")
    return is_pillows and defer_pngs.is_applied and png.is_plain(file) and probes.is_exact("png")


def load(file: Any, data: bytes) -> Any:
    """Does what Pillow's `load` does, given the file's bytes. None leaves it to Pillow."""
    start = perf_counter()
    inflated = png.inflate(file, data, file.tile[0][2])
    kernel.progress()[kernel.Progress.DECODE] += perf_counter() - start
    if inflated is None:
        return None
    pixels, end = inflated
    if file.mode == "P":  # Pillow moves a palette into the pixels' memory as it loads
        vars(file)[pending.CORE] = pixels.palette = Image.core.new("P", (1, 1))
        with deferring(False):
            Image.Image.load(file)
    pending.make_pending(file, pixels)
    pending.note_source(pixels.held_bytes())
    local.report.update({BY_KERNEL: 1, PIXEL_BYTES: pixels.held_bytes()})
    file.tile, file.readonly, file.map, file._PngImageFile__idat = [], 0, None, 0
    file.fp.seek(end)
    file.load_end()
    if file._exclusive_fp:
        file.fp.close()
    file.fp = None
    return pending.access_of(file, any_mode=True)
