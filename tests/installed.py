"""Checks an installed copy of the package. It needs only the package's own requirements.

python installed.py [--kernel]
"""

import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance

import threadloader
from threadloader import transforms


class OwnDataset(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as file:
            image = file.convert("RGB").resize((32, 24), Image.Resampling.BILINEAR)
        return np.array(image), np.array(ImageEnhance.Color(image).enhance(1.4))


def main():
    package = Path(threadloader.__file__).parent
    assert not (package.parent / "setup.cfg").exists(), "this is a checkout"
    assert (package / "py.typed").exists()

    recipe = transforms.Compose([transforms.Resize((24, 32)), transforms.PILToTensor()])
    noise = np.random.default_rng(0).integers(0, 256, (6, 48, 64, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(record=True) as notices:
        paths = [Path(root, "class", f"{index}.jpg") for index in range(len(noise))]
        paths[0].parent.mkdir()
        for pixels, path in zip(noise, paths, strict=True):
            Image.fromarray(pixels).save(path)
        own = OwnDataset(paths)
        resized, enhanced = torch.utils.data.default_collate([own[index] for index in range(6)])

        deferred = threadloader.DataLoader(own, 2, num_workers=2)
        assert torch.cat([images for _, images in deferred]).equal(enhanced)
        has_warned = any("native kernel is missing" in str(notice.message) for notice in notices)
        folder = threadloader.datasets.ImageFolder(root, recipe)
        native = threadloader.DataLoader(folder, 2, num_workers=2)
        assert torch.cat([images for images, _ in native]).permute(0, 2, 3, 1).equal(resized)

    assert has_warned != ("--kernel" in sys.argv)
    if "--kernel" in sys.argv:
        assert "images (native)" in native.explain(), native.explain()
        assert "6 by the kernel" in deferred.explain(), deferred.explain()
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled()
    print(*(notice.message for notice in notices), package, sep="\n")
    if sys.platform == "linux":
        maps = Path("/proc/self/maps").read_text().split()
        print(*{name for name in maps if "libjpeg" in name}, sep="\n")


if __name__ == "__main__":
    main()
