"""What the cache's tests share."""

import time
from contextlib import closing

from PIL import Image

from tests.loaders import Samples, assert_same, seed_everything
from threadloader import DataLoader
from threadloader.images import kernel


def assert_unchanged(dataset, cache="64MB", epochs=3, between=lambda epoch: None, **options):
    """Runs a loader with the cache beside one without. Returns each epoch's hits and bytes."""
    options = {"batch_size": 5, "shuffle": True, "num_workers": 2} | options
    ours, plain = DataLoader(dataset, cache=cache, **options), DataLoader(dataset, **options)
    hits, sizes = [], []
    with closing(ours):
        for epoch in range(epochs):
            between(epoch)
            batches = []
            for loader in (ours, plain):
                seed_everything(epoch)
                batches.append(list(loader))
            assert_same(*batches)
            assert ours.stats().skipped == plain.stats().skipped
            hits.append(ours.stats().cache_hits - sum(hits))
            sizes.append(ours.stats().cache_bytes)
    return hits, sizes


def own_dataset(root, transform, opener=Image.open):
    paths = sorted(map(str, root.glob("*/*")))
    return Samples(len(paths), lambda _, index: transform(opener(paths[index]).convert("RGB")))


def settle():
    """Waits until the times of the files written so far can be trusted."""
    time.sleep(0.03)


def watch_reads(monkeypatch, seconds=0.0):
    """Lists the files that a cache reads, and makes each read report that it took so long."""
    paths, read = [], kernel.read_whole_file

    def watched(path, size):
        paths.append(path)
        return read(path, size)[0], seconds

    monkeypatch.setattr(kernel, "read_whole_file", watched)
    return paths
