import contextlib
import itertools
import mmap
from types import SimpleNamespace

import pytest
import torch

from threadloader.tools.bench import BenchError, measure


def loader_of(batches):
    return lambda workload: contextlib.nullcontext(iter(batches))


@pytest.mark.parametrize("seconds", [0.001, 2.5, 10])
def test_the_rate_leaves_out_start_up_and_is_not_fooled_by_bursts(workload, monkeypatch, seconds):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(measure, "time", clock)
    monkeypatch.setattr(measure.usage, "cpu_seconds", lambda processes: 2 * clock.now)

    def two_batches_a_second():
        clock.now += 5
        while True:
            clock.now += 1
            yield from (None, None)

    speed = measure.measure_speed(loader_of(two_batches_a_second()), workload, seconds)
    assert speed.images_per_second == 2 * workload.batch_size
    assert speed.first_batch_seconds == 6
    assert speed.cpu_seconds_per_image == pytest.approx(1 / workload.batch_size)


def test_memory_readings_show_a_leak(workload):
    def leaking():
        leaked = []
        while True:
            leaked.append(
                mmap.mmap(-1, 40_000_000, access=mmap.ACCESS_COPY)
            )  # fresh, unlike malloc
            leaked[-1].write(bytes(40_000_000))
            yield torch.zeros(3, 3, 224, 224), torch.zeros(3)

    first, _, third = measure.measure_memory(loader_of(leaking()), workload, 3)
    assert third - first > 60_000_000


@pytest.mark.parametrize(
    "images",
    [
        torch.zeros(3, 3, 224, 224, dtype=torch.uint8),
        torch.zeros(3, 3, 112, 112),
        torch.zeros(2, 3, 224, 224),
        torch.zeros(3, 224, 224, 3).permute(0, 3, 1, 2),
    ],
)
def test_a_loader_that_delivers_something_cheaper_is_refused(workload, images):
    with pytest.raises(BenchError, match="dtype, shape"):
        measure.measure_memory(loader_of(itertools.repeat((images, torch.zeros(3)))), workload, 1)
