import collections
import enum
import functools
import gc
import hashlib
import io
import itertools
import multiprocessing
import pickle
import queue
import sys
import threading
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, get_worker_info
from torchvision import tv_tensors

from tests.loaders import Samples, assert_matches_fork
from threadloader import DataLoader, shared
from threadloader.isolation.copying import Copier
from threadloader.isolation.snapshot import Snapshot

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


def copied(value):
    return Copier(Snapshot({"dataset": value}, 1).state_of)[value]


class Colour(enum.Enum):
    RED = 1


class Marker:
    pass


class Slotted:
    __slots__ = ("count", "unset")

    def __init__(self):
        self.count = 0

    def step(self):
        self.count += 1
        return self.count


class AttributeDict(dict):
    def __init__(self):
        self.__dict__ = self
        self.count = 0


def bump(holder, key):
    holder[key] += 1
    return holder[key] + 0


def with_closure():
    state = Slotted()
    return Samples(9, lambda self, index: state.step(), state=state)


def with_views(make):
    whole = make(6)
    return Samples(9, lambda s, _: bump(s.part, 0) + s.whole[2], whole=whole, part=whole[2:])


def on_one_memory(array, tensor):
    return Samples(9, lambda s, _: bump(s.array, 0) + s.tensor[0], array=array, tensor=tensor)


def ragged():
    rows = np.empty(2, object)
    rows[:] = [0], [0, 0]
    return Samples(9, lambda s, _: bump(s.rows[1], 0), rows=rows)


def with_weak_parent(weak, follow):
    dataset = Samples(9, lambda s, _: bump(vars(s), "calls") + follow(s.parent).calls, calls=0)
    dataset.parent = weak(dataset)
    return dataset


def in_a_long_and_a_short_container():
    keys = [Slotted() for _ in range(3000)]
    return Samples(9, lambda s, i: s.names[s.keys[i]], keys=keys, names=dict.fromkeys(keys[:9], 1))


def counting_in(values):
    return Samples(9, lambda s, _: int(bump(s.values, 0)), values=values)


class Namesake(Slotted):
    __module__ = "lightning_data"


class LongList(list):
    calls = 0

    def __len__(self):
        return 9

    def __getitem__(self, index):
        self.calls += 1
        return self.calls


class Setting(enum.Enum):
    COUNTS = [0]


def hashing(digest, index):
    digest.update(bytes([index]))
    return digest.hexdigest()


def weakly_held(kind):
    held = Slotted2()
    table = kind({"a": held} if kind is weakref.WeakValueDictionary else {held: held})
    return Samples(
        9, lambda s, _: next(iter(s.table.values())).step() + s.held.count, table=table, held=held
    )


class Slotted2(Slotted):
    pass


def through_a_queue(dataset, index):
    dataset.ready.put(index)
    return dataset.ready.get() + dataset.ready.qsize()


def first_use_only(dataset, index):
    was_set = dataset.event.is_set()
    dataset.event.set()
    return was_set


def with_a_thread():
    def load(dataset, index):
        if not dataset.thread.is_alive() and not dataset.found:
            dataset.thread.start(), dataset.thread.join()
        return dataset.found[0]

    found = []
    thread = threading.Thread(target=lambda: found.append(get_worker_info().id))
    return Samples(9, load, thread=thread, found=found)


def prefilled(waiting):
    waiting.put(7)
    return waiting


def grown_set():
    """Its table is larger than a copy's, and so it iterates in another order."""
    numbers = set(range(0, 4000, 7))
    numbers -= set(range(0, 3900))
    return Samples(9, lambda s, _: list(s.numbers), numbers=numbers)


class OnlySets:
    def __set__(self, owner, value):
        vars(owner)["counts"] = value


class WithSetter:
    counts = OnlySets()

    def __init__(self):
        self.counts = [0]


class LocalWithDefault(threading.local):
    count = 0


def with_partials():
    dataset = Samples(9, lambda s, _: s.step())
    dataset.step = functools.partial(lambda *, owner: bump(owner.counts, 0), owner=dataset)
    dataset.counts, dataset.many = [0], [(queue.Queue(), iter([[n]])) for n in range(400)]
    return dataset


def iterator_on_a_sibling():
    rows = [[number] for number in range(99)]
    next(rest := iter(rows))
    return Samples(9, lambda s, _: next(s.rest)[0], rows=rows, rest=rest)


STATEFUL = {
    "descriptor that only sets": lambda: Samples(
        9, lambda s, _: bump(s.it.counts, 0), it=WithSetter()
    ),
    "local with a default": lambda: Samples(
        9, lambda s, i: setattr(s.it, "count", s.it.count + 1) or s.it.count, it=LocalWithDefault()
    ),
    "partials in cycles": with_partials,
    "iterator on a sibling": iterator_on_a_sibling,
    "view of a dict": lambda: Samples(9, lambda s, _: bump(*s.it, 0), it={1: [0]}.values()),
    "lock that is never released": lambda: Samples(
        9, lambda s, _: s.lock.acquire(False), lock=threading.Lock()
    ),
    "value of an enum": lambda: Samples(9, lambda *_: bump(Setting.COUNTS.value, 0)),
    "hash": lambda: Samples(9, lambda s, i: hashing(s.digest, i), digest=hashlib.sha256(b"a")),
    "compressor": lambda: Samples(
        9, lambda s, i: s.z.compress(b"a") + s.z.flush(zlib.Z_SYNC_FLUSH), z=zlib.compressobj()
    ),
    "weak values": lambda: weakly_held(weakref.WeakValueDictionary),
    "weak keys": lambda: weakly_held(weakref.WeakKeyDictionary),
    "queue": lambda: Samples(9, through_a_queue, ready=prefilled(queue.Queue())),
    "event": lambda: Samples(9, first_use_only, event=threading.Event()),
    "thread": with_a_thread,
    "executor": lambda: Samples(
        9,
        lambda s, _: s.pool.submit(lambda: get_worker_info().id).result(),
        pool=ThreadPoolExecutor(1),
    ),
    "order of a set": grown_set,
    "counter without end": lambda: Samples(9, lambda s, _: next(s.it), it=itertools.count(5)),
    "object without state": lambda: Samples(
        9, lambda s, i: vars(s.it).setdefault("first", i), it=Marker()
    ),
    "parameter": lambda: Samples(
        9, lambda s, _: float(s.weight.data.add_(1)), weight=torch.nn.Parameter(torch.zeros(1))
    ),
    "masked array": lambda: counting_in(np.ma.masked_array([0, 1], [False, True])),
    "memoryview": lambda: counting_in(memoryview(bytearray(2))),
    "image": lambda: Samples(
        9,
        lambda s, i: s.image.putpixel((i, 0), 9) or s.image.tobytes(),
        image=Image.new("L", (9, 1)),
    ),
    "unpickled array": lambda: counting_in(pickle.loads(pickle.dumps(np.zeros(999)))),
    "protocol 5": lambda: counting_in(pickle.loads(pickle.dumps(np.zeros(999), 5))),
    "tensor subclass": lambda: counting_in(tv_tensors.Mask(torch.zeros(1, 1))),
    "object array": ragged,
    "tensor on an array": lambda: on_one_memory(array := np.zeros(2), torch.from_numpy(array)),
    "array on a tensor": lambda: on_one_memory((tensor := torch.zeros(2)).numpy(), tensor),
    "weak reference": lambda: with_weak_parent(weakref.ref, lambda parent: parent()),
    "weak proxy": lambda: with_weak_parent(weakref.proxy, lambda parent: parent),
    "long and short": in_a_long_and_a_short_container,
    "module named like a library": lambda: Samples(9, lambda s, _: s.it.step(), it=Namesake()),
    "subclass of list": lambda: LongList(range(70_000)),
    "attribute": lambda: Samples(9, lambda s, _: bump(vars(s), "calls"), calls=0),
    "nested": lambda: Samples(9, lambda s, _: bump(s.deep[0]["a"], 0), deep=({"a": [0]},)),
    "slots": lambda: Samples(9, lambda s, _: s.helper.step(), helper=Slotted()),
    "method": lambda: Samples(9, lambda s, _: s.step(), step=Slotted().step),
    "partial": lambda: Samples(9, lambda s, _: s.step(), step=functools.partial(bump, [0], 0)),
    "cache": lambda: Samples(9, lambda s, _: s.f(), f=functools.lru_cache(0)(Slotted().step)),
    "builtin method": lambda: Samples(9, lambda s, _: s.pop(), pop=list(range(50)).pop),
    "closure": with_closure,
    "defaultdict": lambda: Samples(9, lambda s, _: bump(s.d, 1), d=collections.defaultdict(int)),
    "counter": lambda: Samples(9, lambda s, _: bump(s.d, 1), d=collections.Counter()),
    "deque": lambda: Samples(
        9, lambda s, i: s.d.append(i) or sum(s.d), d=collections.deque([1], maxlen=2)
    ),
    "attribute dict": lambda: Samples(
        9, lambda s, _: bump(s.d, "count") + s.d.count, d=AttributeDict()
    ),
    "iterator": lambda: Samples(9, lambda s, _: next(s.it), it=iter(range(99))),
    "bytes io": lambda: Samples(9, lambda s, _: s.f.read(1)[0], f=io.BytesIO(bytes(range(99)))),
    "bytearray": lambda: Samples(9, lambda s, _: bump(s.b, 0), b=bytearray(1)),
    "array views": lambda: with_views(np.zeros),
    "tensor views": lambda: with_views(torch.zeros),
    "long list": lambda: Samples(9, lambda s, _: bump(s.counts, 0), counts=[0] * 5000),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state_is_per_worker_as_under_fork(name):
    assert_matches_fork(STATEFUL[name])


@pytest.mark.parametrize("persistent", [False, True])
def test_state_inside_subset_and_concat(persistent):
    def make():
        inner = STATEFUL["slots"]()
        return ConcatDataset([Subset(inner, [0, 3, 4]), inner, STATEFUL["array views"]()])

    assert_matches_fork(make, shuffle=True, persistent_workers=persistent)


def test_dataset_collate_fn_and_init_fn_share_one_copy():
    class Tagged(Samples):
        def tag(self, worker):
            self.worker = worker

        def collate(self, samples):
            return self.worker, samples

    def make():
        dataset = Tagged(8, lambda self, index: self.worker)
        return dataset, {"worker_init_fn": lambda n: dataset.tag(n), "collate_fn": dataset.collate}

    assert_matches_fork(make)


def test_what_processes_share_too_is_not_copied():
    same = {
        "shared tensor": torch.zeros(2).share_memory_(),
        "value": multiprocessing.Value("i"),
        "array": multiprocessing.RawArray("i", 2),
        "queue": multiprocessing.SimpleQueue(),
        "enum": Colour.RED,
        "a library's constant": np._NoValue,
        "module": np,
        "declared": shared([]),
    }
    clone = copied(Samples(1, **same))
    assert [name for name, value in same.items() if getattr(clone, name) is not value] == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which memory is shared")
def test_a_tensor_on_memory_from_multiprocessing_stays_shared():
    cache = torch.from_numpy(np.ctypeslib.as_array(multiprocessing.RawArray("d", 8)))
    list(DataLoader(Samples(8, lambda s, i: bump(s.cache, i), cache=cache), num_workers=2))
    assert cache.tolist() == [1] * 8


@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_each_worker_may_cut_down_its_dataframe():
    frame = pytest.importorskip("pandas").DataFrame({"a": range(8)})

    def shard(worker):
        get_worker_info().dataset.frame.drop(range(worker, 8, 2), inplace=True)

    dataset = Samples(4, lambda s, index: s.frame.a.iloc[index], frame=frame)
    assert_matches_fork(lambda: dataset, worker_init_fn=shard)


def test_copies_can_be_edited_under_inference_mode():
    with torch.inference_mode():
        assert_matches_fork(lambda: counting_in(torch.zeros(1)))


def test_copies_do_not_pile_up_in_cycles_or_method_caches():
    alive = weakref.WeakSet()

    class Cyclic(Samples):
        @functools.cache  # noqa: B019
        def __getitem__(self, index):
            alive.add(self)
            return index

    dataset = Cyclic(4)
    dataset.itself = dataset
    gc.disable()
    try:
        for _ in range(30):
            list(DataLoader(dataset, num_workers=2))
        assert len(alive) == 0
    finally:
        gc.enable()


class Clip(Samples):
    def __init__(self, frames, shared):
        super().__init__(2, frames=[(f"{n}.jpg", n) for n in range(frames)], shared=shared)
        self.calls = [0]

    def __getitem__(self, index):
        return bump(self.calls, 0), self.shared.step(), self.frames[index][1]


def test_datasets_in_a_long_list_are_copied_when_they_are_used():
    def make():
        shared = Slotted()
        return ConcatDataset([Clip(2, shared) for _ in range(12_000)]), {"sampler": [*range(9)] * 3}

    assert_matches_fork(make)


def test_so_are_those_in_a_long_dict():
    def make():
        step = Slotted()
        parts = {
            n: Samples(1, lambda s, _: bump(s.n, 0) + step.step(), n=[0]) for n in range(20_000)
        }
        return Samples(12, lambda s, index: s.parts[index % 3][0] + s.parts.get(7)[0], parts=parts)

    assert_matches_fork(make, epochs=1)


def test_cycles_and_long_chains():
    head = node = Samples(1)
    for _ in range(5000):
        node.next = node = Samples(1, previous=node)
    head.cycle = ([head],)
    clone = copied(head)
    assert clone is not head and clone.cycle[0][0] is clone


def test_a_local_class_is_not_kept_alive():
    def fold():
        data = np.zeros(2)

        class Rows(Samples):
            def __getitem__(self, index):
                return data[index]

        list(DataLoader(Rows(2), num_workers=1))
        return weakref.ref(data)

    reference = fold()
    gc.collect()
    assert reference() is None


def test_a_copys_finaliser_does_not_run():
    deleted = shared([])

    class Owner(Samples):
        def __del__(self):
            deleted.append(id(self))

    dataset = Owner(4)
    assert len(list(DataLoader(dataset, num_workers=2))) == 4
    gc.collect()
    assert deleted == []


def test_objects_in_a_dataframe():
    pandas = pytest.importorskip("pandas")

    def make():
        frame = pandas.DataFrame({"a": [[0] for _ in range(3)], "b": np.zeros(3)})
        return Samples(9, lambda s, index: bump(s.frame.a[index % 3], 0), frame=frame)

    assert_matches_fork(make)


def test_no_isolation_shares_the_dataset():
    dataset = Samples(4, lambda self, _: self is dataset)
    assert all(DataLoader(dataset, None, num_workers=2, isolation="none"))
