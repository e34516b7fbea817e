"""OpenCV's and torchvision's decoders on a worker against the same on the main thread."""

import zlib

import numpy as np
import pytest
import torch
from torchvision import io

from tests.images.rendering import needs_kernel, orientation_tag
from tests.loaders import Samples, assert_matches_fork
from tests.pictures import encode, picture
from threadloader import DataLoader
from threadloader.images import hooks, kernel
from threadloader.images.local import BY_KERNEL, reporting

pytestmark = [needs_kernel, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

PHOTO = encode(picture(53, 41))
FILES = [
    *(encode(picture(53, 41), subsampling=each) for each in range(3)),
    encode(picture(9, 30).convert("L")),
    encode(picture(53, 41), exif=orientation_tag(6), dpi=(72, 72)),
    encode(picture(53, 41), progressive=True),
    encode(picture(53, 41), "PNG"),
    *(PHOTO[:-90], PHOTO[:-90] + PHOTO[-2:], PHOTO[:40], b"", None),
]


def _is_small(path):
    return (kernel.jpeg_size(path.read_bytes()) or [999])[0] < 700


@pytest.fixture(params=["made", "real"])
def paths(request, tmp_path, shared_data):
    if request.param == "real":
        found = [path for path in shared_data("images").glob("*/*") if ".jp" in path.suffix]
        return [path for path in sorted(found) if _is_small(path)]
    for number, data in enumerate(FILES):
        if data is not None:
            (tmp_path / str(number)).write_bytes(data)
    return [tmp_path / str(number) for number in range(len(FILES))]


def count_by_the_kernel(calls):
    def outcome(call):
        try:
            result = call()
        except Exception as error:
            return type(error), str(error)
        pixels = np.asarray(result)
        values = None if result is None else zlib.crc32(pixels.tobytes())
        return type(result), pixels.shape, pixels.strides, pixels.flags.writeable, values

    with reporting() as report:
        for number, call in enumerate(calls):
            expected = outcome(call)
            with hooks.deferred_images():
                assert outcome(call) == expected, number
    return report[BY_KERNEL]


def test_opencv(paths):
    cv2 = pytest.importorskip("cv2")

    def calls():
        for path in paths:
            yield lambda path=path: cv2.imread(str(path))
            yield lambda path=path: cv2.imdecode(np.fromfile(path, np.uint8), flags=1)
            for flags in (-1, 0, 2, 17, 128, 129, 256):
                yield lambda path=path, flags=flags: cv2.imread(str(path), flags)

    assert count_by_the_kernel(calls()) >= 20


def test_torchvision(paths):
    modes = io.ImageReadMode

    def calls():
        for path in paths:
            yield lambda path=path: io.read_image(str(path))
            yield lambda path=path: io.decode_jpeg(io.read_file(str(path)), modes.RGB)
            yield lambda path=path: io.decode_image(path, "rgb", apply_exif_orientation=True)
            for mode in (modes.GRAY, modes.RGB_ALPHA, "none"):
                yield lambda path=path, mode=mode: io.decode_image(str(path), mode)

    assert count_by_the_kernel(calls()) >= 14


def test_a_function_that_was_imported_by_its_name(tmp_path):
    imread = pytest.importorskip("cv2").imread
    (tmp_path / "photo.jpg").write_bytes(PHOTO)
    dataset = Samples(4, lambda *_: torch.from_numpy(imread(str(tmp_path / "photo.jpg"))))
    assert_matches_fork(lambda: dataset)
    dataset.load = lambda *_: io.decode_image(str(tmp_path / "photo.jpg"))
    list(loader := DataLoader(dataset, num_workers=1))
    assert "4 by the kernel" in loader.explain()
