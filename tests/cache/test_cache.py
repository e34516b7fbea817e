import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from threadloader.cache.cache import Cache
from threadloader.cache.store import ENTRY_BYTES, Label

LABEL = Label(1, bytes(16))


def add(cache, key, size, level=7):
    return cache.add(key, LABEL, (size,), lambda out: out.fill(level)) is not None


@given(st.integers(1, 9000), st.lists(st.tuples(st.integers(0, 9), st.integers(0, 900))))
def test_it_stays_within_its_bound_and_gives_what_was_put_in(bound, steps):
    cache, expected = Cache(bound), {}
    for level, (key, size) in enumerate(steps):
        if not size:
            cache.discard(key)
            assert not cache.has(key)
        elif add(cache, key, size, level):
            expected[key] = [level] * size
            assert cache.has(key)
        assert cache.used <= bound
        assert all(cache.find(k).data.tolist() == v for k, v in expected.items() if cache.has(k))


def test_threads_never_share_a_place():
    cache = Cache(400_000)
    with ThreadPoolExecutor(4) as pool:
        added = list(pool.map(lambda key: add(cache, key, 500, key % 256), range(1000)))
    assert sum(added) == (400_000 - 400_000 // 32) // (500 + ENTRY_BYTES)
    assert all((cache.find(key).data == key % 256).all() for key in range(1000) if added[key])


def test_an_entry_is_read_only_and_unseen_until_it_is_written():
    cache = Cache(10_000)
    with pytest.raises(ZeroDivisionError):
        cache.add(1, LABEL, (2, 2, 3), lambda out: 1 / cache.has(1))
    assert not cache.has(1) and add(cache, 1, 5)
    with pytest.raises(ValueError):
        cache.find(1).data[0] = 0


def test_the_index_takes_no_more_than_it_is_charged():
    cache, count = Cache(10**7), 10_923  # the dict has just grown
    add(cache, 0, 1)
    tracemalloc.start()
    for number in range(count):
        add(cache, hash(str(number)), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + 16 * count < cache.used  # with what the allocator rounds up


def test_a_full_cache_starts_over_only_when_much_of_it_is_out_of_date():
    cache = Cache(20_000)
    count = sum(add(cache, key, 700) for key in range(30))
    cache.discard(0)
    assert not add(cache, 0, 700) and cache.has(count - 1)
    for key in range(count // 2):
        cache.discard(key)
    assert not add(cache, 0, 700) and cache.used == 0 and add(cache, 0, 700)


def test_new_memory_is_taken_only_once_the_old_is_gone():
    cache = Cache(10_000)
    add(cache, 1, 5)
    held, memory = cache.find(1).data, weakref.ref(cache._store.memory)
    cache.clear()
    assert not add(cache, 2, 5) and held.tolist() == [7] * 5
    del held
    assert memory() is None and add(cache, 2, 5)
