"""Pending images: PIL images whose pixels are still a DeferredImage.

Such an image has Pillow's own class, and only lacks the attribute that holds the pixels. A
descriptor on the class makes them when anything reads that attribute, on whichever thread.
"""

import sys
from functools import partial
from typing import Any
from weakref import ref

from PIL import Image

from .image import DeferredImage
from .local import ASKED, local

MODES = ("RGB", "L")
# From Pillow 11 on, `im` is a property.
CORE = "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"

_PENDING = "_pending_pixels"
_MOST_RECENT_BYTES = 64 << 20
_MOST_RECENT = 4096


class PixelAccess:
    """The pixels of one pending image, made at first use. `load()` returns this."""

    __slots__ = ("image", "_core", "_access")

    def __init__(self, image: DeferredImage) -> None:
        self.image: DeferredImage | None = image
        self._core: list[Any] = []
        self._access: Any = None

    def core(self) -> Any:
        if image := self.image:
            self._core.append(image.to_core())  # of two threads, the first wins
            self.image = None
        return self._core[0]

    def _open(self) -> Any:
        self._access = self.core().pixel_access(False)
        return self._access

    def __getitem__(self, place: Any) -> Any:
        return (self._open() if self._access is None else self._access)[place]

    def __setitem__(self, place: Any, colour: Any) -> None:
        (self._open() if self._access is None else self._access)[place] = colour


class _CoreOnDemand:
    """The descriptor that renders a pending image when Pillow reads its pixels.

    It has no __set__, so an image that has its pixels never comes here.
    """

    def __get__(self, image: Image.Image | None, owner: type) -> Any:
        if image is None:
            return self
        local.report[ASKED, _asker()] += 1
        return _make_plain(image)


def _make_plain(image: Image.Image) -> Any:
    names = image.__dict__
    if access := names.get(_PENDING):
        if CORE not in names:
            names.setdefault(CORE, access.core())
        names.pop(_PENDING, None)
    if CORE not in names:
        raise AttributeError(CORE)
    return names[CORE]


def _asker() -> str:
    """Returns the name of the Pillow function through which the dataset asked for pixels."""
    frame, name = sys._getframe(2), "Image.im"
    while frame.f_back and (module := frame.f_globals.get("__name__", "")).startswith("PIL."):
        if frame.f_code.co_name.isidentifier():
            name = f"{module[4:]}.{frame.f_code.co_name}"
        frame = frame.f_back
    return name


def allow_pending_images() -> None:
    setattr(Image.Image, CORE, _CoreOnDemand())


def make_pending(image: Image.Image, pixels: DeferredImage) -> Image.Image:
    names = image.__dict__
    names[_PENDING] = PixelAccess(pixels)
    del names[CORE]
    local.recent.append(ref(image))
    return image


def derive(origin: Image.Image, pixels: DeferredImage) -> Image.Image:
    """A new pending image, with the info that Pillow would hand on from `origin`."""
    return make_pending(origin._new(pixels), pixels)  # type: ignore[arg-type]


def to_pil(pixels: DeferredImage) -> Image.Image:
    """A PIL image for the user's code. It is pending if this thread has the hooks on."""
    return make_pending(pixels.wrap(pixels), pixels) if local.defers else pixels.to_pil()


def is_pillows(value: Any) -> bool:
    """Whether it is an image of one of Pillow's own classes, and not of a user's subclass."""
    return isinstance(value, Image.Image) and type(value).__module__.startswith("PIL.")


def access_of(image: Image.Image) -> PixelAccess | None:
    """Returns a pending image's PixelAccess, or None for any other value."""
    names = image.__dict__
    access = None if CORE in names else names.get(_PENDING)
    pixels = access and access.image
    # Some code sets these two itself.
    return access if pixels and pixels.size == image.size and pixels.mode == image.mode else None


def pixels_of(image: Image.Image, may_copy: bool = True) -> DeferredImage | None:
    """Returns a PIL image as a DeferredImage, or None if the kernel cannot take it.

    A file is loaded first. An image that has its pixels is copied, since it may be edited later.
    """
    access = access_of(image)
    is_wanted = access is None and image.mode in MODES and (may_copy or image.format == "JPEG")
    if is_wanted and is_pillows(image):
        image.load()
        access = access_of(image)
        if access is None and may_copy and image.mode in MODES and 0 not in image.size:
            pixels = DeferredImage.copy_of(image)
            note_source(4 * image.width * image.height)
            return pixels
    return access.image if access else None


def note_source(size: int) -> None:
    """Counts the bytes of a file or copy that pending images may keep alive."""
    local.recent_bytes += size
    if local.recent_bytes > _MOST_RECENT_BYTES or len(local.recent) > _MOST_RECENT:
        sweep()


def sweep() -> None:
    """Renders the recent images that take less memory once rendered, as a thumbnail does."""
    recent, local.recent, local.recent_bytes, older = local.recent, [], 0, local.older
    for image in filter(None, map(ref.__call__, recent)):
        access = access_of(image)
        pixels = access and access.image
        if pixels and pixels.held_bytes() <= 4 * pixels.width * pixels.height:
            older[id(image)] = ref(image, partial(older.pop, id(image)))
        else:
            _make_plain(image)


def make_all_plain() -> None:
    """Renders every pending image of this thread."""
    for image in filter(None, map(ref.__call__, [*local.recent, *local.older.copy().values()])):
        _make_plain(image)
    local.recent, local.recent_bytes = [], 0
    local.older.clear()
