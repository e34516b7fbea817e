import io

import pytest
import torch
from PIL import Image, ImageDraw
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.images.rendering import needs_kernel
from tests.loaders import Samples
from tests.pictures import MEAN, STD, encode, make_folder, picture, train_recipe
from threadloader import DataLoader

pytestmark = needs_kernel


def explained(dataset):
    """After an epoch, by label."""
    loader = DataLoader(dataset, 2, num_workers=1)
    list(loader)
    return {line[:8].strip(": "): line[8:] for line in loader.explain().splitlines()}


def photos(transform, **options):
    data = encode(picture(60, 50), **options)
    return Samples(4, lambda *_: transform(Image.open(io.BytesIO(data)).convert("RGB")))


def test_says_what_the_kernel_did_for_a_dataset_of_ones_own():
    lines = explained(photos(train_recipe(v1)))
    assert lines["images"].endswith(": 4 by the kernel") and "pillow" not in lines
    assert {"crop", "resize"} <= set(lines["kernel"].split(", "))


def test_names_the_call_that_needed_the_pixels():
    def marked(image):
        ImageDraw.Draw(image).point((0, 0))
        return v1.ToTensor()(image)

    assert "ImageDraw.Draw (4)" in explained(photos(marked))["pillow"]


def test_says_why_pillow_decoded():
    lines = explained(photos(train_recipe(v1), format="BMP"))
    assert "4 by Pillow (BMP)" in lines["images"] and "baseline" in lines["faster"]


@pytest.mark.parametrize("dataset", [Samples(4, lambda *_: "text"), photos(train_recipe(v1))])
def test_gives_no_advice_that_does_not_apply(dataset):
    assert "fuse" not in str(explained(dataset))


def test_a_recipe_that_is_mostly_unknown_is_not_called_native(tmp_path):
    steps = [v1.RandomHorizontalFlip(), lambda image: torch.rand(3, 8, 8), v1.Normalize(MEAN, STD)]
    lines = explained(ImageFolder(make_folder(tmp_path), v1.Compose(steps)))
    assert lines["route"] == "python" and "fails" not in lines["steps"]
