import io

import pytest
from PIL import Image, ImageFile, PngImagePlugin, features

from tests.pictures import encode, picture
from threadloader.cache.images import ImageCache
from threadloader.images import hooks, kernel
from threadloader.images.local import HITS, caching, reporting

pytestmark = [
    pytest.mark.skipif(bool(kernel.MISSING), reason="needs the kernel"),
    pytest.mark.filterwarnings("ignore"),
]


def observe(source, prepare):
    """All that a dataset can learn from a file, or the error."""
    try:
        with Image.open(io.BytesIO(source) if type(source) is bytes else source) as file:
            prepare(file)
            file.load()
            seen = [file.mode, file.size, file.tobytes(), file.getpalette(), repr(file.info)]
            seen += [file.filename, file.tile, repr(dict(file.getexif())), getattr(file, "text", 0)]
            seen += [file.convert("RGB").resize((9, 7)).tobytes(), file.convert("RGBA").tobytes()]
            if getattr(file, "n_frames", 1) > 1:
                file.seek(1)
                seen.append(file.tobytes())
            return seen
    except Exception as error:
        return type(error), str(error).partition("<")[0]


def hits_when_loaded_again(source, prepares=(lambda file: None,) * 3):
    cache, hits = ImageCache(1 << 28), []
    for prepare in prepares:
        expected = observe(source, prepare)
        with reporting() as report, caching(cache), hooks.deferred_images():
            assert observe(source, prepare) == expected, source
        hits.append(report[HITS])
    return hits


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def frames():
    return {"save_all": True, "append_images": [picture(37, 29, 1)]}


KINDS = [
    *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")),
    *(("PNG", "P", {"transparency": 3}), ("PNG", "RGB", {"transparency": (1, 2, 3)})),
    *(("JPEG", "RGB", {"progressive": True}), ("JPEG", "CMYK", {}), ("MPO", "RGB", frames())),
    *(("TIFF", mode, {"compression": "tiff_lzw"}) for mode in ("RGB", "P", "F", "I", "1")),
    *(
        ("TIFF", "RGB", {"exif": turned()}),
        ("TIFF", "RGB", {"compression": "tiff_lzw", **frames()}),
    ),
    *(("GIF", "P", {"transparency": 3}), ("BMP", "RGB", {})),
    *(("PPM", "RGB", {}), ("WEBP", "RGB", {}), ("WEBP", "RGBA", {}), ("AVIF", "RGB", {})),
]


@pytest.mark.parametrize("as_path", [False, True])
@pytest.mark.parametrize(("format", "mode", "options"), KINDS)
def test_a_cached_file_is_as_pillow_loads_it(tmp_path, format, mode, options, as_path):
    if format in ("WEBP", "AVIF") and not features.check(format.lower()):
        pytest.skip(f"this Pillow has no {format}")
    image = picture(37, 29).convert("L" if mode == "I;16" else "RGB").convert(mode)
    (tmp_path / "file").write_bytes(data := encode(image, format, **options))
    assert hits_when_loaded_again(str(tmp_path / "file") if as_path else data) == [0, 1, 1]


def test_what_follows_a_pngs_pixels_is_still_read():
    data, chunk = encode(picture(200, 150), "PNG"), io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"tEXt", b"late\0text")
    data = data[:-12] + chunk.getvalue() + data[-12:]
    assert {"late": "text"} in observe(data, lambda file: None)
    assert hits_when_loaded_again(data) == [0, 1, 1]


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "GIF", "MPO"])
def test_another_frame_is_never_taken_for_the_first(format):
    data = encode(picture(37, 29), format, **frames())
    hits_when_loaded_again(data, [lambda file, at=at: file.seek(at) for at in (0, 1, 0, 1)])


def test_a_draft_has_an_entry_of_its_own():
    drafts = [lambda file, side=side: file.draft("RGB", (side, side)) for side in (9, 40, 9, 40)]
    assert hits_when_loaded_again(encode(picture(99, 90)), drafts) == [0, 0, 1, 1]


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_a_truncated_file_loads_only_while_that_is_allowed(monkeypatch, format):
    def allow(value):
        return lambda _: monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", value)

    data = encode(picture(99, 90), format)[:-900]
    assert hits_when_loaded_again(data, map(allow, [True, True, False])) == [0, 1, 0]


def test_real_files_of_every_kind(shared_data):
    paths = [path for path in shared_data("images").glob("*/*") if path.stat().st_size < 200_000]
    twice = (lambda file: None,) * 2
    assert sum(hits_when_loaded_again(str(path), twice)[1] for path in paths) > 0.8 * len(paths)
