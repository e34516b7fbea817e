"""What reduced_decode gains on 12-megapixel JPEGs, and how far it moves the pixels."""

import argparse
import io
import random
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as T

from threadloader import fuse
from threadloader.datasets import ImageFolder
from threadloader.tools.bench.report import describe_machine, table
from threadloader.tools.bench.workload import folder_or_generated

WIDTH, HEIGHT = 4032, 3024
RECIPES = {
    "RandomResizedCrop(224)": [T.RandomResizedCrop(224), T.RandomHorizontalFlip()],
    "Resize(256), CenterCrop(224)": [T.Resize(256), T.CenterCrop(224)],
}


def mosaic(photos: ImageFolder, rng: random.Random, enlarged: int) -> bytes:
    """A JPEG as a phone saves it, tiled with small photos at `enlarged` times their size."""
    canvas = Image.new("RGB", (WIDTH, HEIGHT))
    width, height = 336 * enlarged, 252 * enlarged
    for top in range(0, HEIGHT, height):
        for left in range(0, WIDTH, width):
            photo, _ = photos[rng.randrange(len(photos))]
            tile = T.CenterCrop((252, 336))(photo).resize((width, height), Image.Resampling.LANCZOS)
            canvas.paste(tile, (left, top))
    file = io.BytesIO()
    canvas.save(file, "JPEG", quality=92, subsampling="4:2:0")
    return file.getvalue()


def timed(
    load: Callable[[bytes], torch.Tensor], data: bytes, seed: int
) -> tuple[float, np.ndarray]:
    torch.manual_seed(seed)
    start = time.process_time()
    pixels = load(data)
    return time.process_time() - start, pixels.numpy().astype(int)


def compare(steps: list, files: list[bytes], rounds: int) -> list[str]:
    transform = T.Compose([*steps, T.PILToTensor()])
    loaders = [
        lambda data: transform(Image.open(io.BytesIO(data)).convert("RGB")),
        fuse(transform),
        fuse(transform, reduced_decode=True),
    ]
    seconds, errors = [], []
    for seed, data in enumerate(files * rounds):
        times, (exact, _, reduced) = zip(
            *(timed(each, data, seed) for each in loaders), strict=True
        )
        seconds.append(times)
        errors.append(abs(reduced - exact))
    theirs, full, fast = np.mean(seconds, axis=0) * 1000
    return [
        *(f"{each:.0f} ms" for each in (theirs, full, fast)),
        f"{full / fast:.2f}",
        f"{np.mean(errors):.2f} / {np.percentile(errors, 99):.0f} / {np.max(errors)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.reduced_decode", description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="photos to tile, by class (default: generated ones)"
    )
    parser.add_argument("--files", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    torch.set_num_threads(1)

    rows, rng = [], random.Random(0)
    with folder_or_generated(args.folder) as folder:
        photos = ImageFolder(folder)
        # Gain and error both depend on how much detail a pixel holds.
        for enlarged in (1, 4):
            files = [mosaic(photos, rng, enlarged) for _ in range(args.files)]
            about = f"tiles at {enlarged}x, {np.mean([len(file) for file in files]) / 1e6:.1f} MB"
            for name, steps in RECIPES.items():
                rows.append([name, about, *compare(steps, files, args.rounds)])
    print(describe_machine())
    print("CPU time per photo. Error in levels of 255 from torchvision: mean / 99% / largest.\n")
    print(table(["recipe", "photos", "torchvision", "full", "reduced", "gain", "error"], rows))


if __name__ == "__main__":
    main()
