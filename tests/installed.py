"""Checks an installed copy of the package. It needs only the package's own requirements.

python installed.py [--kernel]
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import threadloader
from threadloader import transforms


def main():
    package = Path(threadloader.__file__).parent
    assert not (package.parent / "setup.cfg").exists(), "this is a checkout"
    assert (package / "py.typed").exists()

    recipe = transforms.Compose([transforms.Resize(24), transforms.PILToTensor()])
    noise = np.random.default_rng(0).integers(0, 256, (6, 48, 64, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(record=True) as notices:
        paths = [Path(root, "class", f"{index}.jpg") for index in range(len(noise))]
        paths[0].parent.mkdir()
        for pixels, path in zip(noise, paths, strict=True):
            Image.fromarray(pixels).save(path)
        dataset = threadloader.datasets.ImageFolder(root, recipe)
        loader = threadloader.DataLoader(dataset, 2, num_workers=2)
        ours = torch.cat([images for images, _ in loader]).permute(0, 2, 3, 1).numpy()
        pillows = [Image.open(path).resize((32, 24), Image.Resampling.BILINEAR) for path in paths]
        assert np.abs(ours - np.array(pillows, int)).max() <= 2

    if "--kernel" in sys.argv:
        assert "images (native)" in loader.explain(), loader.explain()
    else:
        assert any("native kernel is missing" in str(notice.message) for notice in notices)
    print(*(notice.message for notice in notices), package, sep="\n")
    if sys.platform == "linux":
        maps = Path("/proc/self/maps").read_text().split()
        print(*{name for name in maps if "libjpeg" in name}, sep="\n")


if __name__ == "__main__":
    main()
