import io

import pytest
import torch

from threadloader import DataLoader
from threadloader.batches.host import HostMemory
from threadloader.batches.pinned import PinnedMemory

from .records import check_menagerie, menagerie
from .workloads import SLOW_KERNEL_CYCLES, WORKLOADS, assert_same_batches, make_loader, on_host


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 0}, {"memory_format": torch.channels_last}], ids=str
)
def test_kept_batches_are_pinned_and_own_their_storage(cuda, folder, workload, options):
    kept = on_host(make_loader(workload, folder, pin_memory=True, **options))
    for part in (part for batch in kept for part in batch):
        assert part.is_pinned()
        assert part.untyped_storage().nbytes() == part.nbytes
    assert_same_batches(kept, on_host(make_loader(workload, folder, **options)))


@pytest.mark.parametrize("workload", ["images", "tensors", "python", "python with uneven shapes"])
def test_the_user_may_copy_a_slice_without_blocking(cuda, folder, workload):
    loader, seen = make_loader(workload, folder, pin_memory=True), []
    for _ in range(2):
        for batch in loader:
            torch.cuda._sleep(SLOW_KERNEL_CYCLES)
            seen.append([part[1:].to("cuda", non_blocking=True) for part in batch])
    expected = [[part[1:] for part in batch] for batch in on_host(make_loader(workload, folder))]
    assert_same_batches(seen, expected)


def test_saving_one_tensor_saves_no_other(cuda, folder):
    *_, (images, labels) = make_loader("python", folder, pin_memory=True)
    for tensor in (images, labels):
        file = io.BytesIO()
        torch.save(tensor, file)
        assert tensor.nbytes < file.tell() < tensor.nbytes + 4096


def test_every_kind_of_batch_keeps_its_type(cuda):
    values = torch.rand(1024, 4)  # large enough for workers to put it into pinned memory
    options = {"num_workers": 1, "collate_fn": lambda _: menagerie(values), "pin_memory": True}
    *_, batch = DataLoader(range(6), **options)
    assert all(place.is_pinned() for place in check_menagerie(batch, values))


def test_a_pin_memory_of_the_users_own_is_called(cuda):
    class Custom:
        def pin_memory(self):
            return "its own result"

    class Doubling(torch.Tensor):
        def pin_memory(self):
            return self * 2

    parts = [Custom(), torch.ones(1).as_subclass(Doubling), torch.ones(1, requires_grad=True)]
    ((custom, doubled, tracked),) = DataLoader([0], collate_fn=lambda _: parts, pin_memory=True)
    assert (custom, doubled.item()) == ("its own result", 2)
    assert tracked.is_pinned() and tracked.requires_grad


LARGE = [name for name in WORKLOADS if name != "grey pixels"]  # which are too small to reserve for


@pytest.mark.parametrize(
    "workload, options",
    [(workload, {"device": "cuda"}) for workload in LARGE]
    + [(workload, {"pin_memory": True}) for workload in LARGE if "uneven" not in workload]
    + [("python", {"pin_memory": True, "memory_format": torch.channels_last})],
    ids=str,
)
def test_in_steady_state_the_training_thread_copies_no_image(machine, folder, workload, options):
    loader = make_loader(workload, folder, drop_last=True, **options)
    on_host(loader)
    before = machine.intercept.bytes_pinned_by_copy
    batches = on_host(loader, epochs=1)
    labels_and_table = 4 * 8 + 3 * 256 * 4
    assert machine.intercept.bytes_pinned_by_copy - before <= len(batches) * labels_and_table


def test_a_batch_that_outgrows_its_reservation_is_pinned_all_the_same(cuda):
    pinned, host = PinnedMemory(torch.device("cuda")), HostMemory()
    for size, fits in [(20_000, False), (30_000, True), (90_000, False), (20_000, True)]:
        values = torch.randint(256, (size,), dtype=torch.uint8)
        kept = pinned.reserve(host.take, None).unshare(values)
        assert kept.is_pinned() == fits
        sent = pinned.pin(kept)
        assert sent.is_pinned() and torch.equal(sent, values) and (sent is kept) == fits
