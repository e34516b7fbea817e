"""The rest of the program must not notice the patches."""

import copy
import inspect
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.loaders import Samples, assert_same, draw, forked_loader, run_script, seed_everything
from threadloader import DataLoader


@pytest.fixture
def workers_running():
    def meddle(worker):
        seed_everything(worker)
        torch.set_num_threads(1)

    batches = iter(DataLoader(Samples(999, draw), num_workers=2, worker_init_fn=meddle))
    next(batches), next(batches)
    yield batches


def on_new_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_importing_and_running_without_isolation_patch_nothing():
    run_script("""
        import random, sys, threading, warnings
        import numpy, torch, torch.utils.data

        def state():
            modules = random, numpy.random, torch, torch.random, torch.utils.data._utils.worker
            names = [(name, id(value), id(getattr(value, "__code__", None))) for module in modules
                     for name, value in list(vars(module).items())
                     if type(value).__module__ in ("builtins", "threadloader.patching.diverting")
                     and callable(value)]
            kernels = torch._C._dispatch_get_registrations_for_dispatch_key("CustomRNGKeyId")
            return names, kernels, torch.get_num_threads(), threading.active_count()

        before, drawn = state(), (random.getstate(), torch.get_rng_state().tolist())
        import threadloader
        assert state() == before and (random.getstate(), torch.get_rng_state().tolist()) == drawn
        assert not {"cv2", "torchvision"} & set(sys.modules)
        assert len(list(threadloader.DataLoader(range(8), num_workers=2, isolation="none"))) == 8
        assert state() == before
        list(threadloader.DataLoader(range(8), num_workers=2))
        assert state() != before
    """)


def test_other_threads_draw_from_the_programs_streams(workers_running):
    seed_everything(5)
    next(workers_running)
    _, python, numpy, tensor = on_new_thread(lambda: draw(None, 0))
    assert python == random.Random(5).random() and numpy == np.random.RandomState(5).rand()
    assert torch.equal(tensor, torch.rand(2, generator=torch.Generator().manual_seed(5)))


def test_thread_counts_stay(request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(3)
    request.getfixturevalue("workers_running")
    assert torch.get_num_threads() == on_new_thread(torch.get_num_threads) == 3


def test_torchs_own_workers_can_fork_meanwhile(workers_running):
    def load(dataset, index):
        return draw(dataset, index), torch.utils.data.get_worker_info().id

    seed_everything(1)
    theirs = list(forked_loader(Samples(8, load), 2, num_workers=2))
    seed_everything(1)
    assert_same(list(DataLoader(Samples(8, load), 2, num_workers=2)), theirs)
    assert theirs[0][1].is_shared()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript(workers_running):
    def noisy(x: torch.Tensor) -> torch.Tensor:
        torch.manual_seed(3)
        return x + torch.rand(2)

    assert torch.equal(torch.jit.script(noisy)(torch.ones(2)), noisy(torch.ones(2)))


COMPILE = """
    import random, sys, numpy as np, torch
    from threadloader import DataLoader

    takes_random = torch.__version__ >= "2.14"  # torch 2.6 cannot compile it in any case

    def step(x):
        x = x * (random.random() if takes_random else random.uniform(0, 1))
        x = x + random.randint(1, 99) + torch.rand(1)
        return x + torch.from_numpy(np.random.rand(1))

    def compiled():
        torch._dynamo.reset()
        function = torch.compile(step, backend="eager", fullgraph=True)
        function(torch.ones(1))
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [function(torch.ones(1)).item() for _ in range(3)]

    if {compiles_first}:
        print(compiled())
    batches = iter(DataLoader(range(99), num_workers=2))
    print(compiled())
"""


def test_torch_compile_needs_no_graph_break():
    scripts = [COMPILE.format(compiles_first=first) for first in (True, False)]
    with ThreadPoolExecutor() as pool:
        both, alone = pool.map(run_script, scripts)
    assert both.splitlines() == [alone.strip()] * 2


def test_patched_functions_pickle_and_describe_themselves(workers_running):
    functions = random.random, random.shuffle, np.random.rand, np.random.seed, torch.seed
    for function in functions:
        data = pickle.dumps(function)
        assert b"threadloader" not in data and pickle.loads(data) is function
        assert copy.deepcopy(function) is function and function.__doc__
    assert random.randint.__name__ == "randint"
    assert random.random.__self__.getstate() == random._inst.getstate() == random.getstate()
    assert list(inspect.signature(random.randint).parameters) == ["a", "b"]
    assert list(inspect.signature(torch.manual_seed).parameters) == ["seed"]
    assert "default_generator" in inspect.getsource(torch.get_rng_state)
