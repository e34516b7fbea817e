import itertools

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.pictures import MEAN, STD, picture
from threadloader import transforms

DTYPES = [torch.uint8, torch.int16, torch.int32, torch.float16, torch.float32, torch.float64]
LEVELS = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs.as_subclass(torch.Tensor), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "P", "RGBA", "CMYK", "I", "F"])
@pytest.mark.parametrize("library, name", [(v1, "ToTensor"), (v1, "PILToTensor"), (v2, "ToImage")])
def test_pil_images_of_each_mode(library, name, mode):
    image = picture(11, 7).convert(mode)
    assert_equal(getattr(transforms, name)()(image), getattr(library, name)()(image))


@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 1), (5, 4, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_arrays(shape, dtype):
    array = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    assert_equal(transforms.ToTensor()(array), v1.ToTensor()(array))
    assert_equal(transforms.ToImage()(array), v2.ToImage()(array))


@pytest.mark.parametrize("source, target", list(itertools.product(DTYPES, DTYPES)))
def test_changes_of_dtype(source, target):
    image = v1.ConvertImageDtype(source)(LEVELS)
    assert_equal(transforms.ToDtype(target)(image), v2.ToDtype(target)(image))
    if target == torch.int32 and source in (torch.float16, torch.float32):
        with pytest.raises(RuntimeError, match="too coarse"):
            transforms.ConvertImageDtype(target)(image)
        return
    assert_equal(transforms.ConvertImageDtype(target)(image), v1.ConvertImageDtype(target)(image))
    assert_equal(transforms.ToDtype(target, True)(image), v2.ToDtype(target, True)(image))


@pytest.mark.parametrize("inplace", [False, True])
def test_normalize(inplace):
    batch = torch.rand(2, 3, 5, 4, generator=torch.Generator().manual_seed(0))
    expected = v1.Normalize(MEAN, STD)(batch)
    result = transforms.Normalize(MEAN, STD, inplace)(batch)
    assert_equal(result, expected)
    assert torch.equal(batch, result) == inplace


def test_errors_say_what_is_wrong():
    with pytest.raises(TypeError, match="ToTensor before"):
        transforms.Normalize(MEAN, STD)(picture(4, 4))
    with pytest.raises(ValueError, match="std"):
        transforms.Normalize([0], [0])(LEVELS.float())
    with pytest.raises(ValueError, match="dtype"):
        transforms.ToDtype("float32")
