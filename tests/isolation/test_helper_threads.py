from concurrent.futures import ThreadPoolExecutor

from torch.utils.data import IterableDataset, get_worker_info

from tests.loaders import Samples, Shards, assert_matches_fork, draw, forked_loader, run_script
from threadloader import DataLoader, shared


class ReadsAhead(Shards):
    def __iter__(self):
        with ThreadPoolExecutor(1) as helper:
            return iter(helper.submit(lambda: list(Shards.__iter__(self))).result())


def test_a_workers_own_thread_has_its_info_and_its_streams():
    assert_matches_fork(lambda: ReadsAhead([5, 3]))


def test_a_thread_that_outlives_its_worker_becomes_an_ordinary_one():
    with shared(ThreadPoolExecutor(1)) as helper:
        dataset = Samples(1, lambda *_: helper.submit(lambda: get_worker_info().id).result())
        assert list(DataLoader(dataset, None, num_workers=1)) == [0]
        assert helper.submit(get_worker_info).result() is None
        assert helper.submit(draw, None, 7).result()[0] == 7


def test_torchs_workers_inside_a_worker_have_their_own_info():
    class Outer(IterableDataset):
        def __iter__(self):
            return (sample[0] for sample in forked_loader(Shards([1, 1]), None, num_workers=2))

    assert list(DataLoader(Outer(), None, num_workers=1)) == [0, 100]


def test_a_helper_that_is_busy_in_torch_does_not_abort_the_exit():
    source = """
        import threading, torch
        from threadloader import DataLoader

        def spin():
            while True:
                torch.ones(300, 300) @ torch.ones(300, 300)

        start = lambda _: threading.Thread(target=spin, daemon=True).start()
        print(len(list(DataLoader(range(4), num_workers=2, worker_init_fn=start))))
    """
    assert run_script(source) == "4\n"
