"""A JPEG that is opened in one call, with Pillow's parser run on demand."""

import io
from contextlib import ExitStack
from unittest import mock

import pytest
from PIL import Image, ImageOps, ImagePalette
from PIL.JpegImagePlugin import JpegImageFile

from tests.images.rendering import needs_kernel, orientation_tag
from tests.pictures import encode, picture
from threadloader.images import hooks

pytestmark = needs_kernel

TAGGED = encode(picture(40, 30), dpi=(300, 300), exif=orientation_tag(6), comment=b"hello")


@pytest.fixture(params=["str", "Path", "bytes", "file"])
def opener(request, tmp_path):
    def open_as_asked(data):
        (path := tmp_path / "photo.JPG").write_bytes(data)
        sources = {"str": str(path), "Path": path, "bytes": io.BytesIO(data)}
        return Image.open(sources.get(request.param) or files.enter_context(path.open("rb")))

    with ExitStack() as files:
        yield open_as_asked


def parses(call):
    """How often Pillow's parser runs in a call, once it is sure to give Pillow's result."""
    expected, calls = call(), []
    with hooks.deferred_images():
        call()  # with the probes
        with mock.patch.object(
            JpegImageFile, "_read_dpi_from_exif", lambda image: calls.append(1), create=True
        ):
            call()
        assert call() == expected
    return len(calls)


@pytest.mark.skipif(not hasattr(JpegImageFile, "_read_dpi_from_exif"), reason="an older Pillow")
def test_the_parser_runs_only_for_what_the_header_holds(opener):
    def pixels(image):
        return image.size, image.mode, image.format, image.convert("RGB").resize((9, 9)).size

    assert parses(lambda: pixels(opener(TAGGED))) == 0
    assert parses(lambda: ImageOps.exif_transpose(opener(encode(picture(9, 7)))).size) == 0
    assert parses(lambda: opener(TAGGED).convert("L").crop((0, 0, 5, 5)).info) == 1
    assert parses(lambda: ImageOps.exif_transpose(opener(TAGGED)).tobytes()) == 1


@pytest.mark.parametrize("already_read", [0, 1, 5000, 1 << 20])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("side", [9, 400])
def test_a_file_that_the_dataset_opened_stays_usable(tmp_path, side, kind, already_read):
    picture(side, side).save(path := tmp_path / "photo.jpg", kind)

    def use():
        with path.open("rb") as file:
            seen = [file.read(already_read)]
            for _ in range(2):
                seen += Image.open(file).convert("RGB").tobytes(), file.tell(), file.read()
                seen += file.seek(-7, io.SEEK_CUR), file.read(3), file.seek(2), file.read(9)
            return seen

    expected = use()
    with hooks.deferred_images():
        assert use() == expected


def test_every_attribute_is_pillows(opener):
    def attributes(image):
        names = [name for name in theirs if name not in ("fp", "_fp", "_im", "im", "_exif")]
        return [getattr(image, name) for name in names]

    theirs = vars(opener(TAGGED))
    expected = attributes(opener(TAGGED))
    with hooks.deferred_images():
        image = opener(TAGGED)
    assert type(image) is JpegImageFile and attributes(image) == expected


@pytest.mark.parametrize(
    "data",
    [b"", b"\xff\xd8\xff", TAGGED[:100], TAGGED[:-50]],
    ids=["empty", "start", "head", "cut"],
)
def test_an_error_comes_at_the_call_where_pillow_raises_it(opener, data):
    def outcome():
        reached = []
        with pytest.raises(OSError) as caught:
            reached.append(opener(data).size)
            opener(data).convert("RGB")
        return reached, caught.type

    expected = outcome()
    with hooks.deferred_images():
        assert outcome() == expected


def test_the_limit_on_pixels_holds(opener, monkeypatch):
    with hooks.deferred_images():
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
        with pytest.warns(Image.DecompressionBombWarning):
            opener(TAGGED)
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
        with pytest.raises(Image.DecompressionBombError):
            opener(TAGGED)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_palette_that_is_assigned_to_a_grey_image_holds(format):
    def coloured():
        image = Image.open(io.BytesIO(encode(picture(30, 20).convert("L"), format)))
        image = image.crop((1, 1, 20, 15))
        image.palette = ImagePalette.raw("RGB", bytes(range(256)) * 3)
        return image.transpose(0).convert("RGB").tobytes()

    expected = coloured()
    with hooks.deferred_images():
        assert coloured() == expected
