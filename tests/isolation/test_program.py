"""State in globals, closures, defaults, classes and caches, against torch's forked workers."""

import collections
import contextlib
import cProfile
import ctypes
import functools
import heapq
import importlib
import multiprocessing.pool
import os
import pickle
import random
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import get_worker_info

from tests.isolation import settings_module
from tests.loaders import Samples, assert_matches_fork, assert_same, run_script
from threadloader import DataLoader, shared

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


class Stateful:
    """Its result depends on every earlier call, so sharing it shows without any race."""

    total = 0

    def __call__(self, index):
        self.total = self.total * 3 + index + 1
        return self.total


def worker_id():
    return get_worker_info().id


transform = Stateful()
TABLE = {"train": [Stateful()]}
CONFIG = types.SimpleNamespace(size=3, step=Stateful())
SCRATCH, RNG, SEEN, LAZY, READY = np.zeros(2), np.random.default_rng(0), set(), None, {}
RECORDS, ORDER = [{"width": [8.0]} for _ in range(9)], list(range(9))
DATASET = Samples(9, lambda self, _: self.worker)


def through_a_helper(index):
    return transform(index)


def same_name_as_an_attribute(dataset, index):
    return transform(index), dataset.transform


def made_on_first_use(dataset, index):
    global LAZY
    if LAZY is None:
        LAZY = Stateful()
    return LAZY(index)


def set_by_init(worker):
    global NEVER_DEFINED
    NEVER_DEFINED = DATASET.worker = settings_module.worker = worker


def in_scratch(dataset, index):
    buffer = SCRATCH
    buffer[0] += index
    return SCRATCH.copy()


def get_or_make(cache, key):
    if key not in cache:
        cache[key] = Stateful()
    return cache[key]


def first_time(dataset, index):
    is_new = index % 3 not in SEEN
    SEEN.add(index % 3)
    return is_new


def halved(dataset, index):
    record = RECORDS[index % 2]
    record["width"][0] /= 2
    return record["width"][0]


def shuffled(dataset, index):
    random.shuffle(ORDER)
    return ORDER[0]


def imports_it(dataset, index):
    from tests.isolation.settings_module import counter

    return counter.step()


def remembers(dataset, index):
    if not hasattr(remembers, "step"):
        remembers.step = Stateful()
    return remembers.step(index)


class OnTheClass(Samples):
    step = Stateful()

    def __getitem__(self, index):
        return self.step(index), OnTheClass.step(index), self.helper(index), self.doubled

    @staticmethod
    def helper(index):
        return transform(index)

    @property
    def doubled(self):
        return transform(1)


class Inherits(OnTheClass):
    def __getitem__(self, index):
        return super().__getitem__(index), type(self) is Inherits


class LazyOnTheClass(Samples):
    step = None

    @classmethod
    def load_step(cls):
        if cls.step is None:
            cls.step = Stateful()
        return cls.step

    def __getitem__(self, index):
        if not hasattr(LazyOnTheClass, "owner"):
            LazyOnTheClass.owner = worker_id()
        return self.load_step()(index), self.owner


class MadeOnAWorker:
    def __init__(self, index):
        self.value = transform(index)


def in_a_closure():
    step, last = Stateful(), None

    def remember(value):
        nonlocal last
        last = value

    def load(dataset, index):
        before = last
        remember(step(index))
        return before or 0

    return Samples(9, load)


def with_cache(make, warm=False, size=None):
    cached = functools.lru_cache(size)(make)
    if warm:
        cached(0)

    def load(dataset, index):
        values = cached(index % 2)
        values /= 2
        return values.copy()

    return Samples(9, load)


@functools.cache
def cached_transform():
    return Stateful()


@torch.no_grad()
def decorated_by_a_library(index):
    return transform(index)


@contextlib.contextmanager
def transformed(index):
    yield transform(index)


def in_a_context(dataset, index):
    with transformed(index) as value:
        return value


def imports_it_relatively(dataset, index):
    from .settings_module import counter

    return counter.step()


class Singleton(type):
    instances = {}

    def __call__(cls):
        if cls not in cls.instances:
            cls.instances[cls] = super().__call__()
        return cls.instances[cls]


class Only(Stateful, metaclass=Singleton):
    pass


class WithAnotherLock(Stateful):
    def __init__(self):
        self.download_lock = threading.Lock()


def through_builtins(dataset, index):
    getattr(dataset, dataset.name)[0] = index
    return getattr(dataset, dataset.name)[0]


def in_a_c_buffer(dataset, index):
    dataset.buffer[0] += index
    return dataset.buffer[0]


def caches_a_draw(dataset, index):
    if dataset.cache[index] is None:
        dataset.cache[index] = random.random()
    return dataset.cache[index]


class Record:
    def load(self, index):
        return transform(index)


def using(value):
    """For state that no statement changes by name."""
    return {
        collections.defaultdict: Samples(9, lambda _, index: value[0](index)),
        dict: Samples(9, lambda _, index: get_or_make(key=0, cache=value)(index)),
        list: Samples(9, lambda *_: heapq.heappop(value)),
        collections.deque: Samples(9, lambda *_: rotated()),
        WithAnotherLock: Samples(9, lambda _, index: value(index)),
    }[type(value)]


WHEEL = collections.deque(range(9))


def rotated():
    WHEEL.rotate()
    return WHEEL[0]


@functools.singledispatch
def by_type(value):
    raise TypeError


by_type.register(int, through_a_helper)
CALLS, LOCAL = 0, threading.local()
LOCAL.step = Stateful()


def counts_under_a_lock(dataset, index, lock=threading.Lock()):  # noqa: B008
    global CALLS
    with lock:
        CALLS += 1
        return CALLS


def deletes_a_global(dataset, index):
    global READY
    try:
        del READY
    except NameError:
        return "gone"
    return "deleted"


class CountsOnTheClass(Samples):
    total, seen = 0, []

    def __getitem__(self, index):
        type(self).total += 1
        setattr(CountsOnTheClass, "latest", index)  # noqa: B010
        self.seen.append(index)
        return self.total, self.latest, len(self.seen), getattr(self, "total")  # noqa: B009


class Unnamed:
    """Only ever unpickled on a worker."""

    def load(self, index):
        return transform(index)


def in_a_pool(dataset, index):
    with multiprocessing.pool.ThreadPool(1) as pool:
        return pool.apply(through_a_helper, [index])


def in_the_environment(dataset, index):
    os.environ["THREADLOADER_TEST"] = os.environ.get("THREADLOADER_TEST", "") + str(index)
    return os.getenv("THREADLOADER_TEST")


def format(index):
    return transform(index)


class Step:
    history = []


class FoundAsASubclass(Step):
    def run(self, index):
        super().history.append(index)
        return transform(len(super().history))


CASES = {
    "subclasses and super": lambda: Samples(9, lambda _, i: Step.__subclasses__()[0]().run(i)),
    "global named like a builtin": lambda: Samples(9, lambda _, index: format(index)),
    "builtin that C looks up": lambda: Samples(2, lambda *_: np.fromfile(__file__, "u1", 9)),
    "computed name": lambda: Samples(9, lambda s, i: globals()[s.name](i), name="transform"),
    "eval": lambda: Samples(9, lambda s, i: eval("transform(i)") + eval("transform(1)", globals())),
    "sys.modules": lambda: Samples(9, lambda s, i: sys.modules[__name__].transform(i)),
    "import_module": lambda: Samples(
        9, lambda *_: importlib.import_module("tests.isolation.settings_module").step()
    ),
    "singledispatch": lambda: Samples(9, lambda _, index: by_type(index)),
    "counter under a lock": lambda: Samples(9, counts_under_a_lock),
    "deleted global": lambda: Samples(9, deletes_a_global),
    "threading.local": lambda: Samples(9, lambda _, index: LOCAL.step(index)),
    "counts on the class": lambda: CountsOnTheClass(9),
    "unpickled class": lambda: Samples(
        9, lambda s, i: pickle.loads(s.data).load(i), data=pickle.dumps(Unnamed())
    ),
    "on a thread of the worker's": lambda: Samples(4, in_a_pool),
    "environment": lambda: Samples(9, in_the_environment),
    "id of a copy": lambda: Samples(9, lambda *_: id(transform)),
    "torch's default generator": lambda: Samples(
        9, lambda _, index: torch.default_generator.manual_seed(index) and torch.rand(1)
    ),
    "under a library's decorator": lambda: Samples(9, lambda _, i: decorated_by_a_library(i)),
    "in a context manager": lambda: Samples(9, in_a_context),
    "relative import": lambda: Samples(9, imports_it_relatively),
    "method of a shared record": lambda: Samples(
        9, lambda s, i: s.rows[i]["record"].load(i), rows=[{"record": Record()}] * 3000
    ),
    "metaclass": lambda: Samples(9, lambda _, index: Only()(index)),
    "class held as a value": lambda: Samples(9, lambda s, i: s.kind(i).value, kind=MadeOnAWorker),
    "module held as a value": lambda: Samples(9, lambda s, _: s.held.step(), held=settings_module),
    "builtins": lambda: Samples(9, through_builtins, name="box", box=[0]),
    "C buffer": lambda: Samples(9, in_a_c_buffer, buffer=(ctypes.c_int * 2)()),
    "long list of None": lambda: Samples(9, caches_a_draw, cache=[None] * 100_000),
    "defaultdict": lambda: using(collections.defaultdict(Stateful)),
    "dict passed by keyword": lambda: using({}),
    "heap": lambda: using(list(range(99))),
    "deque": lambda: using(WHEEL),
    "object with an unused lock": lambda: using(WithAnotherLock()),
    "global": lambda: Samples(9, lambda _, index: transform(index)),
    "global in a helper": lambda: Samples(9, lambda _, i: [through_a_helper(n) for n in (i, 1)]),
    "global named like an attribute": lambda: Samples(9, same_name_as_an_attribute, transform=1),
    "global table": lambda: Samples(9, lambda _, index: TABLE["train"][0](index)),
    "global settings": lambda: Samples(9, lambda _, index: CONFIG.step(CONFIG.size)),
    "global made on first use": lambda: Samples(9, made_on_first_use),
    "global scratch array": lambda: Samples(9, in_scratch),
    "global generator": lambda: Samples(9, lambda *_: RNG.random()),
    "global set": lambda: Samples(9, first_time),
    "global records": lambda: Samples(9, halved),
    "global shuffled": lambda: Samples(9, shuffled),
    "global filled by a helper": lambda: Samples(9, lambda _, i: get_or_make(READY, 0)(i)),
    "global in collate_fn": lambda: (Samples(9), {"collate_fn": lambda b: transform(b[0])}),
    "global in a constructor": lambda: Samples(9, lambda _, index: MadeOnAWorker(index).value),
    "set by worker_init_fn": lambda: (
        Samples(9, lambda *_: (NEVER_DEFINED, settings_module.worker)),
        {"worker_init_fn": set_by_init},
    ),
    "the dataset as a global": lambda: (DATASET, {"worker_init_fn": set_by_init}),
    "module attribute": lambda: Samples(9, lambda *_: settings_module.counter.step()),
    "function of a module": lambda: Samples(9, lambda *_: settings_module.step()),
    "import in a function": lambda: Samples(9, imports_it),
    "function attribute": lambda: Samples(9, remembers),
    "class attribute": lambda: OnTheClass(9),
    "through super": lambda: Inherits(9),
    "made on the class": lambda: LazyOnTheClass(9),
    "closure": in_a_closure,
    "default": lambda: Samples(9, lambda _, index, step=Stateful(): step(index)),  # noqa: B008
    "bound method": lambda: Samples(9, lambda _, i, step=Stateful().__call__: step(i)),  # noqa: B008
    "cached transform": lambda: Samples(9, lambda _, index: cached_transform()(index)),
    "cached array": lambda: with_cache(lambda _: np.ones(2)),
    "cached by worker": lambda: with_cache(lambda _: np.full(2, worker_id() + 1.0)),
    "cached draw": lambda: with_cache(lambda _: np.random.rand(2)),
    "cached draw from before": lambda: with_cache(lambda _: np.random.rand(2), warm=True),
    "bounded cache from before": lambda: with_cache(lambda _: np.random.rand(2), True, size=4),
}


@pytest.mark.parametrize("name", CASES)
def test_each_worker_has_its_own(name):
    assert_matches_fork(CASES[name])


@settings(max_examples=12)
@given(st.sampled_from(list(CASES)), st.integers(1, 3), st.booleans(), st.booleans())
def test_with_any_workers(name, workers, persistent, shuffle):
    options = {"num_workers": workers, "persistent_workers": persistent, "shuffle": shuffle}
    assert_matches_fork(CASES[name], **options)


@pytest.mark.parametrize("name", ["global", "closure", "class attribute"])
def test_with_deep_isolation(name):
    expected = list(DataLoader(CASES[name](), None, num_workers=2))
    assert list(DataLoader(CASES[name](), None, num_workers=2, isolation="deep")) == expected


def test_the_program_keeps_its_own_and_nothing_is_left_behind():
    def snapshot():
        homes = globals(), vars(OnTheClass), vars(LazyOnTheClass), vars(settings_module)
        return [dict(names) for names in homes]

    before = snapshot()
    loaders = [iter(DataLoader(kind(9), num_workers=2)) for kind in (OnTheClass, LazyOnTheClass)]
    for batches in loaders:
        next(batches)
    assert OnTheClass.step is before[1]["step"] and OnTheClass.step.total == transform.total == 0
    assert LazyOnTheClass.step is None and not hasattr(LazyOnTheClass, "owner")
    assert all(len(list(batches)) == 8 for batches in loaders)
    assert [names.keys() for names in snapshot()] == [names.keys() for names in before]
    assert dict(vars(OnTheClass)) == before[1]


def test_a_worker_can_pickle_a_function_that_it_has_cloned():
    dataset = Samples(2, lambda _, index: pickle.loads(pickle.dumps(through_a_helper))(index))
    assert list(DataLoader(dataset, None, num_workers=2)) == [1, 2]


def test_a_cache_keeps_what_it_held_and_reopens_a_file():
    computed = shared([])

    @functools.cache
    def table():
        computed.append(1)
        return np.arange(3)

    @functools.cache
    def reader():
        return open(__file__)

    table(), reader()
    dataset = Samples(8, lambda *_: (table().sum(), reader().fileno(), time.sleep(0.01))[:2])
    samples = list(DataLoader(dataset, None, num_workers=2))
    assert computed == [1] and len({reader().fileno(), *(fileno for _, fileno in samples)}) == 3
    reader().close()


def test_a_tokenizer_and_an_albumentations_pipeline():
    tokenizers, album = pytest.importorskip("tokenizers"), pytest.importorskip("albumentations")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 1, "?": 0}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    pipeline = album.Compose([album.RandomCrop(2, 2), album.HorizontalFlip()], seed=0)

    def load(dataset, index):
        tokenizer.enable_truncation(index + 1)
        pipeline.set_random_seed(index)
        time.sleep(0.001)
        image = pipeline(image=np.arange(64, dtype=np.uint8).reshape(8, 8))["image"]
        return len(tokenizer.encode("a " * 99).ids), image.copy()

    # Not against forked workers, which OpenCV's threads can hang.
    dataset = Samples(24, load)
    assert_same(list(DataLoader(dataset, 2, num_workers=3)), list(DataLoader(dataset, 2)))


class Config:
    training = True

    def is_training(self):
        return self.training


@pytest.mark.parametrize("persistent", [False, True])
def test_the_loop_does_not_steer_running_workers(persistent, monkeypatch):
    flags, rows, value, config = {"on": True}, np.ones(1 << 18), True, Config()
    monkeypatch.setattr(Config, "training", True)
    monkeypatch.setattr(settings_module, "worker", True)
    monkeypatch.setenv("THREADLOADER_TEST", "on")

    def load(dataset, index):
        time.sleep(0.002)
        return all(
            [
                *(flags["on"], rows[index], value, settings_module.worker),
                *(Config.training, config.is_training(), os.environ["THREADLOADER_TEST"]),
            ]
        )

    loader = DataLoader(Samples(16, load), None, num_workers=2, persistent_workers=persistent)
    batches = iter(loader)
    flags["on"] = rows[:] = value = settings_module.worker = Config.training = False
    os.environ["THREADLOADER_TEST"] = ""
    assert list(batches) == [True] * 16
    assert list(loader) == [persistent] * 16
    loader.close()
    assert vars(Config)["training"] is False


def test_under_a_profiler():
    with cProfile.Profile():
        assert_matches_fork(CASES["class attribute"])


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    names = []

    def write(name, source, folder="site-packages"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / folder)
        names.append(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


COUNTING = "CALLS = [0]\ndef count():\n    CALLS[0] += 1\n    return CALLS[0]\n"


@pytest.mark.parametrize("folder", ["checkout", "site-packages"])
@pytest.mark.parametrize("name", ["late_module", "wave"])
def test_a_module_that_a_worker_imports(name, folder, write_module, monkeypatch):
    monkeypatch.delitem(sys.modules, name, raising=False)
    write_module(name, COUNTING, folder)
    dataset = Samples(6, lambda *_: __import__(name).count())
    for _ in range(2):
        assert list(DataLoader(dataset, None, num_workers=2)) == [1, 1, 2, 2, 3, 3]


def test_a_late_import_fills_a_registry_and_draws_anew(write_module):
    write_module("registry", "STEPS = {}\nclass Base:\n    kinds = []\n")
    write_module(
        "plugin",
        "import numpy, registry\nregistry.STEPS['a'] = 1\nregistry.Base.kinds.append(2)\n"
        "RNG = numpy.random.default_rng()\n",
    )
    registry = importlib.import_module("registry")

    def load(dataset, index):
        before = len(registry.STEPS) + len(registry.Base.kinds)
        import plugin

        return before, registry.STEPS["a"] + sum(registry.Base.kinds), plugin.RNG.random()

    before, found, drawn = zip(*DataLoader(Samples(4, load), None, num_workers=2), strict=True)
    assert before == (0, 0, 2, 2) and set(found) == {3} and len(set(drawn)) == 4


def test_a_workers_subprocess_has_its_environment():
    def load(dataset, index):
        os.environ["THREADLOADER_TEST"] = str(index)
        code = "import os; print(os.environ['THREADLOADER_TEST'])"
        return int(subprocess.check_output([sys.executable, "-c", code]))

    assert list(DataLoader(Samples(2, load), None, num_workers=2)) == [0, 1]
    assert "THREADLOADER_TEST" not in os.environ


def test_a_script_without_source():
    source = """
        from threadloader import DataLoader

        class Shift:
            total = 0
            def __call__(self, index):
                self.total += index
                return self.total

        shift, seen = Shift(), []

        class Rows:
            def __len__(self): return 6
            def __getitem__(self, index): return seen.append(index) or shift(index)

        print(list(DataLoader(Rows(), None, num_workers=2)), len(seen))
    """
    assert run_script(source) == "[0, 1, 2, 4, 6, 9] 0\n"


def test_an_installed_packages_own_transform(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "installed_data.py").write_text(
        "from torch.utils.data import Dataset\n"
        "class Rows(Dataset):\n"
        "    def __len__(self): return 9\n"
        "    def __getitem__(self, index): return STEP(index)\n"
    )
    monkeypatch.syspath_prepend(folder)
    module = __import__("installed_data")
    module.STEP = Stateful()
    assert_matches_fork(lambda: module.Rows())
    del sys.modules["installed_data"]
