"""What `explain()` says about `cache=`: what it holds, or what it would gain and take."""

import random
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..cache.cache import Cache
from ..cache.sizes import format_size, memory_limit
from ..cache.store import ENTRY_BYTES
from ..images import hooks
from ..images.batch import BatchWriter
from ..images.draws import KernelDraws
from ..images.local import DECODE_SECONDS, HITS, PIXEL_BYTES, SAMPLES, SECONDS, Report, reporting
from ..isolation.streams import Streams
from ..settings import Settings
from .catalog import Catalog
from .files import files_of, open_files
from .recognition import Known
from .route import Route

_MOST_TRIALS, _MOST_SECONDS = 48, 0.5
_MARGIN = 1.1  # on a size, for the files that were not seen
_TRIAL_BYTES = 1 << 29  # reserved, but little of it is touched


class _Estimate(NamedTuple):
    bytes_a_sample: float
    gain: float
    basis: str


def describe_cache(settings: Settings, route: Route, report: Report, cache: Cache) -> str:
    """Returns the lines about the cache. `report` counts the latest epoch's images."""
    in_batches = route.makes_whole_batches and route.name == "images"
    if settings.cache and not route.defers_images:
        return 'it stays empty, since native=False and isolation="none" leave Pillow as it is'
    count, parts = settings.dataset_length, []
    if settings.cache and cache.used:
        held = f"{format_size(cache.used)} of {format_size(cache.bound)} in use"
        parts.append(f"{held}, {report[HITS]:,} hits so far in the latest epoch")
        if not cache.has_refused:
            return parts[0]
    estimate = _try_files(route.catalog, count) if in_batches else _judge_epoch(report)
    if estimate:
        size = format_size(estimate.bytes_a_sample * (count or 1000) * _MARGIN)
        holds = f'cache="{size}" would hold every image' if count else f"1,000 samples take {size}"
        gain = f", for about {estimate.gain:.1f} times the speed from the second epoch on"
        parts.append(f"{holds}{gain * (in_batches or not parts)} ({estimate.basis})")
    elif settings.cache and not parts and (report[SAMPLES] or route.name == "arrays"):
        return "it stays empty, since the dataset opens no image file with Pillow"
    return "; ".join(parts)


def _judge_epoch(report: Report) -> _Estimate | None:
    """Estimates the gain from the latest epoch, for a dataset whose code cannot be tried here."""
    if not (report[PIXEL_BYTES] and report[SAMPLES]):
        return None
    gain = report[SECONDS] / max(report[SECONDS] - report[DECODE_SECONDS], report[SECONDS] / 100)
    basis = "judged by the latest epoch; a leading resize needs less and gains more"
    return _Estimate(report[PIXEL_BYTES] / report[SAMPLES] + ENTRY_BYTES, gain, basis)


def _try_files(catalog: Catalog, count: int) -> _Estimate | None:
    """Loads a few files, with a cache and without."""
    trials, deadline = [], perf_counter() + _MOST_SECONDS
    cache = Cache(min(_TRIAL_BYTES, memory_limit()[0] // 8))
    for index in random.Random(0).sample(range(count), min(count, _MOST_TRIALS)):
        with suppress(Exception), reporting(), hooks.deferred_images():  # a bad file is skipped
            dataset, inner_index = catalog.locate(index)
            known = catalog.known(dataset)
            trials += _try_file(known, known.record(inner_index)[0], index, cache)
        if perf_counter() > deadline or cache.used > cache.bound / 2:
            break
    if not trials:
        return None
    size, before, after = np.mean(trials, axis=0)
    return _Estimate(size, before / after, f"by a trial of {len(trials)} files")


def _try_file(known: Known, path: str, seed: int, cache: Cache) -> list[tuple[int, float, float]]:
    """Returns a file's cached size, and its load times without and with the cache.

    The result is empty if it cannot be cached.
    """
    out = np.ones((1, *known.format[0]), f"u{known.format[1].itemsize}")

    def seconds(cache: Cache | None) -> float:
        writer, start = BatchWriter(out, KernelDraws(Streams(seed)), False), perf_counter()
        for (opened,) in open_files(known, [path], str, cache):
            if isinstance(opened, Exception):
                raise opened
            writer.add(*writer.draw(*opened))
            writer.render(known.plan)
        return perf_counter() - start

    if not files_of(known).versions(cache, [path])[0]:
        return []
    before = cache.used
    seconds(cache)
    return [(cache.used - before, seconds(None), seconds(cache))]
