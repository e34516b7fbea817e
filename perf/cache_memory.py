"""Fill a cache with a million small images, and compare the memory that it takes with its bound.

It needs Linux.
"""

import itertools
import re
import sys
import tempfile
from pathlib import Path

from PIL import Image

from threadloader import DataLoader, datasets, transforms
from threadloader.tools.bench.report import megabytes, table

BOUND = 480_000_000  # a little more than a million entries of 8 x 8 pixels need
FOLDERS, FILES = 1100, 1000


def resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", status)[1])


def many_photos(root: Path) -> datasets.ImageFolder:
    """One folder under many names. The cache goes by path."""
    (root / "0").mkdir()
    for index in range(FILES):
        Image.effect_noise((8, 8), 40).convert("RGB").save(root / f"0/{index}.jpg")
    for index in range(1, FOLDERS):
        (root / str(index)).symlink_to("0")
    return datasets.ImageFolder(
        root, transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
    )


def main() -> int:
    with tempfile.TemporaryDirectory() as root:
        dataset = many_photos(Path(root))
        for _ in itertools.islice(DataLoader(dataset, 256, num_workers=2), 50):
            pass  # so that the threads' and the batches' memory is in the baseline
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        loader = DataLoader(dataset, 256, num_workers=2, cache=BOUND)
        for _ in itertools.chain(loader, loader):
            pass
        stats, peak = loader.stats(), resident("VmHWM") - before
        loader.close()
        sizes = BOUND, stats.cache_bytes, peak, resident("VmRSS") - before
    header = ["entries", "bound", "cache_bytes", "peak growth of the process", "after close()"]
    print(table(header, [[f"{stats.cache_hits:,}", *map(megabytes, sizes)]]))
    return 0 if peak <= BOUND and stats.cache_hits >= 10**6 else 1


if __name__ == "__main__":
    sys.exit(main())
