"""Faults planted in the loader, each of which the simulated device must catch."""

from functools import cache

import pytest
import torch

from threadloader.batches import cuda, delivery, pinned, tensors

from .machine import Stream
from .simulation import simulate
from .test_cuda import contexts_after_loading_to_the_second_gpu, memory_growth
from .workloads import make_loader, train


def no_wait_for_the_copy(patch):
    patch.setattr(Stream, "wait_event", lambda *_: None)


def no_record_stream(patch):
    patch.setattr(torch.Tensor, "record_stream", lambda *_: None)


def pinned_blocks_reused_at_once(patch, take=pinned.PinnedMemory.take):
    patch.setattr(pinned.PinnedMemory, "take", cache(take))


def blocks_cut_through_numpy(patch, take=pinned.PinnedMemory.take):
    def take_part(self, size):
        return torch.from_numpy(take(self, size + 64).numpy()[64:])

    patch.setattr(pinned.PinnedMemory, "take", take_part)


def workers_touch_the_device(patch, storage=delivery.Staging.storage):
    def storage_on_stream(self, size):
        torch.cuda.current_stream()
        return storage(self, size)

    patch.setattr(delivery.Staging, "storage", storage_on_stream)


@pytest.mark.parametrize(
    "plant, workload, workers, fault",
    [
        (no_wait_for_the_copy, "images", 2, "device memory read before it was written"),
        (no_wait_for_the_copy, "python", 2, "device memory read before it was written"),
        (no_record_stream, "images", 2, "device memory overwritten while in use"),
        (no_record_stream, "tensors", 2, "device memory overwritten while in use"),
        (pinned_blocks_reused_at_once, "images", 0, "pinned memory changed before its copy"),
        (blocks_cut_through_numpy, "python", 2, "pinned memory changed before its copy"),
        (workers_touch_the_device, "python", 2, "accelerator call on a worker"),
    ],
)
def test_a_planted_race_is_caught(folder, plant, workload, workers, fault):
    with simulate("cuda") as machine, pytest.MonkeyPatch.context() as patch:
        plant(patch)
        train(make_loader(workload, folder, workers, device="cuda"))
    assert any(fault in found for found in machine.faults)


def test_a_loop_that_runs_ahead_without_bound_is_caught(machine, monkeypatch):
    monkeypatch.setattr(cuda, "_MAX_BATCHES_AHEAD", 1000)
    assert memory_growth() > 12


def test_pinning_on_the_wrong_gpu_is_caught(machine, monkeypatch):
    monkeypatch.setattr(pinned.PinnedMemory, "take", lambda _, size: machine.pin(size))
    assert contexts_after_loading_to_the_second_gpu() == [0, 1]


def test_a_non_blocking_copy_to_mps_is_caught(folder, monkeypatch):
    monkeypatch.setattr(delivery, "move", lambda leaf, device: tensors.move(leaf, device, True))
    with simulate("mps") as machine:
        list(make_loader("tensors", folder, device="mps"))
    assert "MPS may read freed memory after a non-blocking copy" in machine.faults
