"""Pending images: PIL images whose pixels are still a DeferredImage.

Such an image has Pillow's own class, and only lacks the attribute that holds the pixels. A
descriptor on the class makes them when anything reads that attribute, on whichever thread. So it
is with what a JPEG's header holds, such as `info`: Pillow's parser runs when that is asked for.
"""

import io
import sys
from functools import partial
from typing import Any
from weakref import ref

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from .image import DeferredImage
from .local import ASKED, local

MODES = ("RGB", "L")
MOVABLE = (*MODES, "P")
# From Pillow 11 on, `im` is a property.
CORE = "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"

_MODE = "_mode" if "_mode" in vars(Image.Image()) else "mode"
_READONLY = "_readonly" if "_readonly" in vars(Image.Image()) else "readonly"
_BLANK = {name: value for name, value in vars(Image.Image()).items() if name not in (CORE, "info")}

_PENDING = "_pending_pixels"
_HEADER = "_pending_header"  # the file's bytes, until the parser has run
_UNLOADED = "_pending_file"  # its pixels and its stream, until it is loaded or parsed
_BLANK_FILE = _BLANK | dict.fromkeys(["filename", "_exclusive_fp", "_has_tags", _HEADER, _UNLOADED])
_BLANK_FILE[_READONLY] = 1
_LOADED_FILE = {_READONLY: 0, "map": None, "fp": None}
_MOST_RECENT_BYTES = 64 << 20
_MOST_RECENT = 4096


class PixelAccess:
    """The pixels of one pending image, made at first use. `load()` returns this."""

    _access: Any = None

    def __init__(self, image: DeferredImage) -> None:
        self.image: DeferredImage | None = image

    def core(self) -> Any:
        if image := self.image:
            vars(self).setdefault("_core", image.to_core())  # of two threads, the first wins
            self.image = None
        return vars(self)["_core"]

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
        if _UNLOADED not in image.__dict__:
            local.report[ASKED, _asker()] += 1
        return _make_plain(image)


class _HeaderOnDemand:
    """The descriptor for an attribute that Pillow's parser sets."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, image: Image.Image | None, owner: type) -> Any:
        if image is not None:
            _parse(image)
            if self._name in image.__dict__:
                return image.__dict__[self._name]
        raise AttributeError(f"{owner.__name__!r} has no attribute {self._name!r}")


class _NamedBytes(io.BytesIO):
    name: str


def _parse(image: Image.Image) -> None:
    """Gives an image what it lacks of its file's header. Two threads may do that at once."""
    names = image.__dict__
    if (data := names.get(_HEADER)) is None:
        return
    parsed = vars(JpegImageFile(stream := _NamedBytes(data)))
    if unloaded := names.get(_UNLOADED):
        stream.name, parsed["fp"] = names["filename"], unloaded[1] or stream
    elif isinstance(image, JpegImageFile):
        del parsed[CORE]
    else:
        parsed = {"info": parsed["info"]}
    for name, value in parsed.items():
        names.setdefault(name, value)
    names.pop(_HEADER, None)
    names.pop(_UNLOADED, None)


def _make_plain(image: Image.Image) -> Any:
    names = image.__dict__
    _parse(image)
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
    Image.Image.info = _HeaderOnDemand("info")  # type: ignore[assignment]
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "JPEG")
    for name in vars(JpegImageFile(io.BytesIO(file.getvalue()))):
        if not hasattr(JpegImageFile, name):
            setattr(JpegImageFile, name, _HeaderOnDemand(name))


def open_jpeg(pixels: DeferredImage, filename: str, stream: Any, has_tags: bool) -> Image.Image:
    """What `Image.open` returns for a plain JPEG. Without `stream`, it was opened by its name."""
    file = object.__new__(JpegImageFile)
    file.__dict__ = names = _BLANK_FILE.copy()
    names[_MODE], names["_size"], names["filename"] = pixels.mode, pixels.size, filename
    names[_HEADER], names[_UNLOADED] = pixels.source, (pixels, stream)
    names["_exclusive_fp"], names["_has_tags"] = stream is None, has_tags
    return file


def _is_unloaded(names: dict[str, Any]) -> bool:
    """Whether it is a file from `open_jpeg` that Pillow would load just as it was read."""
    if (unloaded := names.get(_UNLOADED)) is None or "fp" in names or "tile" in names:
        return False
    pixels, stream = unloaded
    if stream is not None and (
        stream.closed or (type(stream) is io.BytesIO and stream.getvalue() != pixels.source)
    ):
        return False
    return CORE not in names and names["_size"] == pixels.size and names[_MODE] == pixels.mode


def load_jpeg(file: Image.Image) -> PixelAccess | None:
    """Loads a file from `open_jpeg`. None if that is Pillow's to do."""
    names = file.__dict__
    if not _is_unloaded(names):
        return None
    pixels, stream = names.pop(_UNLOADED)
    if type(stream) is io.BytesIO:
        stream.seek(0, io.SEEK_END)
    names.update(_LOADED_FILE)
    names["tile"], names[_PENDING] = [], (access := PixelAccess(pixels))
    local.recent.append(ref(file))
    note_jpeg(pixels, len(pixels.source))
    return access


def note_jpeg(pixels: DeferredImage, held_bytes: int) -> None:
    local.jpegs.append((pixels.mode, pixels.size))
    note_source(held_bytes)


def lacks_tags(image: Image.Image) -> bool:
    """Whether it is certain, without parsing its header, that an image has no EXIF or XMP."""
    names = image.__dict__
    return names.get("_has_tags") is False and "info" not in names


def info_of(image: Image.Image) -> Any:
    """An image's info for a DeferredImage."""
    names = image.__dict__
    return names["info"] if "info" in names else names.get(_HEADER) or image.info


def has_transparency(image: Image.Image) -> bool:
    return "transparency" in image.__dict__.get("info", ())


def make_pending(image: Image.Image, pixels: DeferredImage) -> Image.Image:
    names = image.__dict__
    names[_PENDING] = PixelAccess(pixels)
    del names[CORE]
    local.recent.append(ref(image))
    return image


def derive(info: Any, pixels: DeferredImage) -> Image.Image:
    """A new pending image, with what Pillow would hand on of `info`, which is from `info_of`."""
    if info and isinstance(info, dict):
        origin = Image.Image()
        origin.info = info
        return make_pending(origin._new(pixels), pixels)  # type: ignore[arg-type]
    image = object.__new__(Image.Image)
    image.__dict__ = names = _BLANK.copy()
    names[_MODE], names["_size"], names[_PENDING] = pixels.mode, pixels.size, PixelAccess(pixels)
    names[_HEADER if info else "info"] = info or {}
    local.recent.append(ref(image))
    return image


def to_pil(pixels: DeferredImage) -> Image.Image:
    """A PIL image for the user's code. It is pending if this thread has the hooks on."""
    return derive(pixels.info, pixels) if local.defers else pixels.to_pil()


def as_pil(value: Any) -> Any:
    return to_pil(value) if type(value) is DeferredImage else value


def at_hand(value: Any) -> DeferredImage | None:
    """An RGB or grey PIL image as a DeferredImage, if no error can come from its file.

    For one that has its pixels, the source is that very image: see `DeferredImage.detached`.
    """
    if type(value) is not Image.Image and not is_pillows(value):
        return None
    names = value.__dict__
    if "info" in names and "transparency" in names["info"] or names.get("palette"):
        return None
    if CORE not in names:
        if pixels := _PENDING in names and names[_PENDING].image:
            is_intact = pixels.size == names["_size"] and pixels.mode == names[_MODE]
            return pixels if is_intact and pixels.mode in MODES else None
        return names[_UNLOADED][0] if _is_unloaded(names) else None
    is_loaded = type(names[CORE]).__name__ == "ImagingCore" and not names.get("tile")
    if is_loaded and names[_MODE] in MODES and 0 not in names["_size"]:
        return DeferredImage(value, names["_size"], names[_MODE])
    return None


def copy(image: Image.Image) -> Image.Image | None:
    """`image.copy()` for one that is pending, or that loading leaves pending."""
    names = image.__dict__
    access = load_jpeg(image) if _UNLOADED in names else access_of(image)
    pixels = access.image if access else pixels_of(image, False, MOVABLE)
    return moved(image, pixels) if pixels else None


def is_pillows(value: Any) -> bool:
    """Whether it is an image of one of Pillow's own classes, and not of a user's subclass."""
    return isinstance(value, Image.Image) and type(value).__module__.startswith("PIL.")


def access_of(image: Image.Image, any_mode: bool = False) -> PixelAccess | None:
    """Returns a pending image's PixelAccess. Without `any_mode`, it must be RGB or grey."""
    names = image.__dict__
    access = None if CORE in names else names.get(_PENDING)
    pixels = access and access.image
    # Some code sets these two itself.
    is_intact = pixels and pixels.size == names["_size"] and pixels.mode == names[_MODE]
    palette = names.get("palette")  # which Pillow applies at the next load, if it has been edited
    if not is_intact or (palette and palette.dirty):
        return None
    return access if any_mode or names[_MODE] in MODES else None


def pixels_of(
    image: Image.Image, may_copy: bool = True, modes: tuple[str, ...] = MODES
) -> DeferredImage | None:
    """Returns a PIL image as a DeferredImage, or None if the kernel cannot take it.

    A file is loaded first. An image that has its pixels is copied, since it may be edited later.
    """
    if access := access_of(image) or load_jpeg(image):
        return access.image
    if image.mode not in modes or not is_pillows(image):
        return None
    if may_copy or image.format in ("JPEG", "PNG"):
        image.load()
    if access := access_of(image, any_mode=True):
        return access.image
    if not may_copy or image.mode not in MODES or 0 in image.size:
        return None
    note_source(4 * image.width * image.height)
    return DeferredImage.copy_of(image)


def moved(image: Image.Image, pixels: DeferredImage) -> Image.Image:
    """As `derive`, for an operation that only moves pixels, and so keeps a palette."""
    if pixels.mode == "P":
        return make_pending(image._new(pixels), pixels)  # type: ignore[arg-type]
    return derive(info_of(image), pixels)


def note_source(size: int) -> None:
    """Counts the bytes of a file or copy that pending images may keep alive."""
    local.recent_bytes += size
    if local.recent_bytes > _MOST_RECENT_BYTES or len(local.recent) > _MOST_RECENT:
        sweep()


def sweep() -> None:
    """Renders the recent images that take less memory once rendered, as a thumbnail does."""
    recent, local.recent, local.recent_bytes, older = local.recent, [], 0, local.older
    for image in filter(None, map(ref.__call__, recent)):
        access = access_of(image, any_mode=True)
        pixels = access and access.image
        if pixels and pixels.held_bytes() <= (4 * pixels.width + 1) * pixels.height:
            older[id(image)] = ref(image, partial(older.pop, id(image)))
        else:
            _make_plain(image)


def make_all_plain() -> None:
    """Renders every pending image of this thread."""
    for image in filter(None, map(ref.__call__, [*local.recent, *local.older.copy().values()])):
        _make_plain(image)
    local.recent, local.recent_bytes = [], 0
    local.older.clear()
