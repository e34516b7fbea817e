"""Deferred images in datasets that know nothing of them."""

import io
import threading
from types import SimpleNamespace

import pytest
import torch
from PIL import Image, ImageFilter
from torchvision import transforms as v1

from tests.images.rendering import needs_kernel
from tests.loaders import Samples, assert_matches_fork, run_script
from tests.pictures import encode, make_folder, picture, train_recipe
from threadloader import DataLoader, convert, install
from threadloader.images import kernel, pending

pytestmark = needs_kernel

PHOTO = encode(picture(160, 120))


def photo():
    return Image.open(io.BytesIO(PHOTO)).convert("RGB")


def is_pending(image):
    return pending.CORE not in vars(image)


def opens_pending(*_):
    return is_pending(photo())


@pytest.mark.parametrize(
    "options, defers",
    [({}, True), ({"native": False}, False), ({"isolation": "none"}, False)],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_the_switches(options, defers, workers):
    for is_deferred in DataLoader(Samples(2, opens_pending), None, num_workers=workers, **options):
        assert is_deferred == defers and not opens_pending()  # the loop's own images never are


def test_under_install_and_convert():
    with install():
        installed = [*torch.utils.data.DataLoader(Samples(1, opens_pending), None, num_workers=1)]
    converted = convert(torch.utils.data.DataLoader(Samples(1, opens_pending), None, num_workers=1))
    assert [*installed, *converted] == [True, True]


def test_under_the_run_command(tmp_path):
    (tmp_path / "train.py").write_text(
        "from torch.utils.data import DataLoader\n"
        "from tests.images.hooks.test_in_the_loader import Samples, opens_pending\n"
        "print(*DataLoader(Samples(1, opens_pending), None, num_workers=1))\n"
    )
    command = ["run", str(tmp_path / "train.py")]
    source = f"import tests; from threadloader.tools.cli import main; main({command})"
    assert run_script(source).split() == ["True"]


def test_other_threads_see_no_change_meanwhile():
    def load(dataset, index):
        seen = []
        helper = threading.Thread(target=lambda: seen.append(opens_pending()))
        helper.start()
        helper.join()
        return seen[0]

    for on_helper in DataLoader(Samples(6, load), None, num_workers=2):
        assert not on_helper and not opens_pending()


@pytest.mark.parametrize(
    "wrap, unwrap",
    [
        (lambda image: {"image": [image]}, lambda sample: sample["image"][0]),
        (lambda image: SimpleNamespace(image=image), lambda sample: sample.image),
        (lambda image: lambda: image, lambda sample: sample()),
    ],
    ids=["containers", "an object", "a closure"],
)
def test_an_image_that_leaves_a_worker_is_plain(wrap, unwrap):
    dataset = Samples(4, lambda *_: wrap(photo().rotate(9)))
    for (sample,) in DataLoader(dataset, num_workers=2, collate_fn=list):
        assert not is_pending(unwrap(sample))
        assert unwrap(sample).tobytes() == photo().rotate(9).tobytes()


def test_a_kept_thumbnail_does_not_keep_its_file():
    def load(dataset, index):
        dataset.kept.append(photo().resize((4, 4)))
        return sum(map(is_pending, dataset.kept))

    assert max(DataLoader(Samples(6, load, kept=[]), None, num_workers=1)) == 1


def test_a_kept_crop_does_not_keep_the_decode_that_it_shares():
    def load(dataset, index):
        image = photo().resize((640, 480))
        dataset.kept.append(image.crop((0, 0, 99, 99)))
        image.crop((1, 1, 9, 9)).tobytes(), image.crop((2, 2, 9, 9)).tobytes()
        return sum(map(is_pending, dataset.kept))

    assert max(DataLoader(Samples(6, load, kept=[]), None, num_workers=1)) == 1


def test_several_views_share_one_decode(monkeypatch):
    decodes, run = [], kernel._kernel.run

    def counting(sources, *rest):
        decodes.extend(source for source in sources if type(source) is bytes and source == PHOTO)
        return run(sources, *rest)

    def load(dataset, index):
        image = photo()
        return [train_recipe(v1)(image) for _ in range(4)]

    monkeypatch.setattr(kernel._kernel, "run", counting)
    assert_matches_fork(lambda: Samples(10, load), epochs=1, num_workers=1)
    assert len(decodes) in (10, 11)  # the first file may be needed to show that there are several


def test_a_file_that_is_replaced_after_loading_keeps_its_pixels(tmp_path):
    def load(dataset, index):
        path = tmp_path / f"{index}.jpg"
        path.write_bytes(PHOTO)
        image = Image.open(path).convert("RGB")
        path.write_bytes(b"something else")
        return v1.ToTensor()(image.filter(ImageFilter.GaussianBlur(1)))

    assert_matches_fork(lambda: Samples(4, load))


def test_timms_recipes(tmp_path):
    timm_data = pytest.importorskip("timm.data")
    root = str(make_folder(tmp_path))
    training = {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25}
    for options in ({}, training):
        transform = timm_data.create_transform(32, interpolation="bicubic", **options)
        dataset = timm_data.ImageDataset(root, transform=transform)
        assert_matches_fork(lambda dataset=dataset: dataset)
