from collections import Counter
from statistics import fmean

import pytest
from PIL import Image, JpegImagePlugin

from threadloader.tools.bench.photos import write_photos


def profile(folder):
    """Mean bytes, mean pixels, and the share of each subsampling."""
    sizes, pixels, samplings = [], [], Counter()
    for path in folder.glob("*/*"):
        with Image.open(path) as image:
            sizes.append(path.stat().st_size)
            pixels.append(image.width * image.height)
            samplings[JpegImagePlugin.get_sampling(image)] += 1
    return fmean(sizes), fmean(pixels), {key: n / len(sizes) for key, n in samplings.items()}


def test_generated_photos_resemble_real_ones(tmp_path, shared_data):
    real_bytes, real_pixels, real_samplings = profile(shared_data("imagenet"))
    write_photos(tmp_path, 100)
    mean_bytes, mean_pixels, samplings = profile(tmp_path)
    assert mean_bytes == pytest.approx(real_bytes, rel=0.1)
    assert mean_pixels == pytest.approx(real_pixels, rel=0.1)
    assert samplings == pytest.approx(real_samplings, abs=0.03)


def test_the_photos_differ_from_each_other_but_not_between_runs(tmp_path, photos):
    write_photos(tmp_path, 5)
    first, second = ([p.read_bytes() for p in sorted(f.glob("*/*"))] for f in (photos, tmp_path))
    assert first == second
    assert len(set(first)) == 5
