"""Serves and fills the cache for the files that Pillow itself decodes, such as PNG.

Pillow's own `load` always runs, since it also reads metadata, sets palettes and closes the file.
Only the decoder is replaced.
"""

import io
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import ImageFile

from ..images import pending
from ..images.hooks.diverting import shortcuts
from ..images.hooks.files import DEPTHS, load_by_pillow
from ..images.image import DeferredImage
from ..images.local import DECODED, deferring, local
from ..patching import Loss, When, patch
from .cache import Cache
from .pixels import OpenedFile

TILED_FORMATS = frozenset({"BMP", "GIF", "JPEG", "MPO", "PNG", "PPM", "TIFF"})
# These decode in an object of their own: the plugin, its class, and the method that gives a frame.
FRAMED_FORMATS = {
    "WEBP": ("WebPImagePlugin", "WebPImageFile", "get_next"),
    "AVIF": ("AvifImagePlugin", "AvifImageFile", "get_frame"),
}
_NO_DECODER = "threadloader"

_Load = Callable[[Any], Any]


class _NoDecoder:
    """A Pillow decoder that finishes at once, and leaves the pixels as they are."""

    pulls_fd = True

    def __init__(self, *_: Any) -> None:
        pass

    setimage = setfd = cleanup = __init__

    def decode(self, _: bytes) -> tuple[int, int]:
        return -1, 0


def load(cache: Cache, file: Any, decode: _Load) -> Any:
    """Stands for `decode(file)` of a file that has tiles."""
    opened = _opened(file) if file.format in TILED_FORMATS and register_decoder.is_applied else None
    if opened and (entry := opened.find(cache)):
        opened.count_hit()
        return _load_from(file, entry.data)
    access = decode(file)
    # A file that Pillow has mapped into memory was never decoded.
    if opened and not (cache.is_full or file.readonly) and file.mode in DEPTHS:
        _keep(cache, opened, file.tobytes())
    return access


def _opened(file: Any) -> OpenedFile | None:
    """Reads a file of which nothing has been decoded yet. None if it must not be cached."""
    stream, names = file.fp, vars(file)
    is_fresh = names.get(pending.CORE, 0) is None and file.tell() == 0
    is_plain = type(file).__module__.startswith("PIL.") and not (
        file.format in ("PNG", *FRAMED_FORMATS) and file.n_frames > 1
    )
    if not (is_fresh and is_plain and isinstance(stream, io.BufferedIOBase | io.FileIO)):
        return None
    most_bytes = 16 * file.width * file.height + (1 << 20)  # not a whole video
    try:
        position = stream.tell()
        stream.seek(0)
        data = stream.read(most_bytes)
        stream.seek(position)
    except Exception:  # Pillow meets it again
        return None
    if type(data) is not bytes or len(data) == most_bytes:
        return None
    settings = file.mode, file.size, repr(file.tile), ImageFile.LOAD_TRUNCATED_IMAGES
    return OpenedFile(data, ("Pillow", file.decoderconfig), stream, hash(settings))


def _keep(cache: Cache, opened: OpenedFile, data: bytes) -> None:
    contents = np.frombuffer(data, np.uint8)
    opened.keep(cache, contents.shape, partial(np.copyto, src=contents))


def _load_from(file: Any, raw: np.ndarray) -> Any:
    _, extents, offset, _ = file.tile[0]
    file.tile = [getattr(ImageFile, "_Tile", lambda *each: each)(_NO_DECODER, extents, offset, ())]
    access = ImageFile.ImageFile.load(file)
    if file.mode not in pending.MODES or file.palette:
        file.frombytes(raw.data)
        return access
    shape = (file.height, file.width, 3)[: 2 + (file.mode == "RGB")]
    pending.note_source(raw.size)
    # A copy, or an image that the dataset keeps would keep the whole cache alive.
    pending.make_pending(file, DeferredImage.of_pixels(raw.reshape(shape).copy()))
    return pending.access_of(file)


def _load_tiff(file: Any) -> Any:
    """Loads a compressed TIFF through the cache. It bypasses `ImageFile.load` for libtiff."""
    if not (local.cache and file.tile and file.use_load_libtiff):
        return None
    stream, access = file.fp, load_by_pillow(file, "TIFF", type(file).load)
    if not getattr(stream, "closed", True):
        file.fp = stream  # which libtiff's route keeps, and an old Pillow needs for the next page
    return access


class _CachedDecoder:
    """Stands for the decoder of a file with one frame, for the length of one `load`."""

    def __init__(self, file: Any, cache: Cache, opened: OpenedFile) -> None:
        self._decoder, self._cache, self._opened = file._decoder, cache, opened
        self._format = file.format
        setattr(self, FRAMED_FORMATS[file.format][2], self._frame)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def _frame(self, *arguments: Any) -> Any:
        if entry := self._opened.find(self._cache):
            self._opened.count_hit()
            return pickle.loads(entry.data.data)
        local.report[DECODED, f"Pillow ({self._format})"] += 1
        frame = getattr(self._decoder, FRAMED_FORMATS[self._format][2])(*arguments)
        if frame is not None and not self._cache.is_full:
            _keep(self._cache, self._opened, pickle.dumps(frame))
        return frame


def _load_frame(file: Any) -> Any:
    cache: Any
    cache, decoder = local.cache, vars(file).get("_decoder")
    if not (cache and decoder and (opened := _opened(file))):
        return None
    file._decoder = _CachedDecoder(file, cache, opened)
    try:
        with deferring(False):
            return file.load()
    finally:
        file._decoder = decoder


@patch("PIL.Image", When.CACHE, ["DECODERS"], needs=["register_decoder"], loss=Loss.SPEED)
def register_decoder(module: Any) -> None:
    """A decoder that does nothing lets Pillow's `load` run around cached pixels."""
    module.register_decoder(_NO_DECODER, _NoDecoder)


_WHY = "Cached pixels stand in for its decoder."
shortcuts(
    "PIL.TiffImagePlugin",
    {"TiffImageFile.load": _load_tiff},
    _WHY,
    needs=["TiffImageFile.load:use_load_libtiff"],
    when=When.CACHE,
)
for _plugin, _kind, _ in FRAMED_FORMATS.values():
    shortcuts(f"PIL.{_plugin}", {f"{_kind}.load": _load_frame}, _WHY, when=When.CACHE)
