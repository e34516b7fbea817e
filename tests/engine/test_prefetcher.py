import threading
import time

import pytest
from torch.utils.data import Subset

from tests.loaders import Samples
from threadloader import DataLoader, shared
from threadloader.engine import prefetcher


@pytest.fixture
def release():
    event = shared(threading.Event())
    yield event
    event.set()


def test_a_timeout_names_the_index_and_shows_the_stack_and_loses_nothing(release):
    def waits_for_storage(dataset, index):
        return index if index != 137 or release.wait(60) else None

    dataset = Subset(Samples(144, waits_for_storage), range(144))
    batches = iter(DataLoader(dataset, 8, num_workers=2, timeout=1))
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 1 seconds.*index 137.*waits_for_"):
        list(batches)
    release.set()
    assert next(batches).tolist() == list(range(136, 144))


def test_a_timeout_says_when_it_is_worker_init_fn(release):
    loader = DataLoader(
        Samples(4), num_workers=1, timeout=0.2, worker_init_fn=lambda _: release.wait()
    )
    with pytest.raises(RuntimeError, match="in worker_init_fn"):
        list(loader)


def test_a_very_long_wait_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(prefetcher, "LONG_WAIT_SECONDS", 0.15)
    dataset = Samples(2, lambda _, index: time.sleep(0.5) or index)
    assert list(DataLoader(dataset, None, num_workers=1)) == [0, 1]
    (message,) = caplog.messages
    assert "Still waiting" in message and "index 0" in message and "time.sleep" in message
