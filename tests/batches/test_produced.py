"""CUDA tensors that the user's code makes on a worker."""

from collections import UserDict
from types import SimpleNamespace

import pytest
import torch

from threadloader import DataLoader
from threadloader.batches.produced import _dense_parts

from ..loaders import Samples
from .machine import Stream
from .simulation import simulate
from .workloads import SLOW_KERNEL_CYCLES

HOLDERS = {
    "tensor": (lambda value: value, lambda batch: batch),
    "nested": (lambda value: {"a": [("x", value)]}, lambda batch: batch["a"][0][1]),
    "object": (lambda value: SimpleNamespace(a=UserDict(b=value)), lambda batch: batch.a["b"]),
}


def sums_on_another_stream(machine, holder="tensor", **options):
    pack, unpack = HOLDERS[holder]

    def start(worker):
        if machine:
            machine.admit_this_thread()

    def collate(indices):
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        return pack(torch.full((1000,), indices[0], device="cuda"))

    options |= {"num_workers": 1, "isolation": "none"}  # or the worker would copy the machine
    loader = DataLoader(Samples(12), collate_fn=collate, worker_init_fn=start, **options)
    with torch.cuda.stream(torch.cuda.Stream()):
        return [total.item() for total in [unpack(batch).sum() for batch in loader]]


@pytest.mark.parametrize("options", [{}, {"device": "cuda"}, {"pin_memory": True}], ids=str)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_loop_on_another_stream_reads_them_in_order(cuda, holder, options):
    assert sums_on_another_stream(cuda, holder, **options) == list(range(0, 12_000, 1000))


@pytest.mark.parametrize(
    "kind, method, fault",
    [
        (Stream, "wait_event", "device memory read before it was written"),
        (torch.Tensor, "record_stream", "device memory overwritten while in use"),
    ],
)
def test_the_simulation_misses_neither_call(kind, method, fault):
    with simulate("cuda") as machine, pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, method, lambda *_: None)
        sums_on_another_stream(machine)
    assert fault in machine.faults


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make, count",
    [
        (torch.Tensor.to_sparse, 2),
        (torch.Tensor.to_sparse_csr, 3),
        (torch.Tensor.to_sparse_csc, 3),
        (lambda rows: torch.nested.nested_tensor(list(rows), layout=torch.jagged), 2),
    ],
)
def test_a_tensor_with_several_storages_is_recorded_by_its_parts(make, count):
    parts = _dense_parts(make(torch.eye(3)))
    assert len({part.untyped_storage().data_ptr() for part in parts}) == count
