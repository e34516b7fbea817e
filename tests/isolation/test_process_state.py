import asyncio
import contextlib
import io
import sys
import threading
import time
import warnings

import pytest
import torch

from tests.loaders import Samples, assert_matches_fork
from threadloader import DataLoader, shared


class HiddenPrints:
    def __enter__(self):
        self.before, sys.stdout = sys.stdout, io.StringIO()
        return sys.stdout

    def __exit__(self, *exception):
        sys.stdout = self.before


@pytest.mark.parametrize(
    "name, redirect",
    [
        ("stdout", lambda: contextlib.redirect_stdout(io.StringIO())),
        ("stderr", lambda: contextlib.redirect_stderr(io.StringIO())),
        ("stdout", lambda: HiddenPrints()),
    ],
)
def test_redirected_output_is_the_workers_alone(name, redirect, monkeypatch):
    def load(dataset, index):
        with redirect() as outer:
            with redirect() as inner:
                time.sleep(0.002)
                print("inner", index, file=getattr(sys, name))
            print("outer", file=None if name == "stdout" else sys.stderr)
        return inner.getvalue() + outer.getvalue()

    monkeypatch.setattr(sys, name, log := io.StringIO())
    for index, text in enumerate(DataLoader(Samples(24, load), None, num_workers=3)):
        print("step", file=getattr(sys, name))
        assert text == f"inner {index}\nouter\n"
    assert getattr(sys, name) is log and log.getvalue() == "step\n" * 24


def test_a_worker_that_silences_itself_for_good(capsys):
    def silence(worker):
        sys.stdout = None

    before = sys.stdout
    for _ in DataLoader(
        Samples(4, lambda *_: print("noise") or 0), num_workers=2, worker_init_fn=silence
    ):
        print("step")
    assert sys.stdout is before and capsys.readouterr().out == "step\n" * 4


def test_warning_filters_are_the_workers_alone():
    def load(dataset, index):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore" if index % 2 else "always")
            time.sleep(0.002)
            warnings.warn(f"sample {index}", stacklevel=1)
        return [str(each.message) for each in caught]

    def ignore_all(worker):
        warnings.filterwarnings("ignore")

    loader = DataLoader(Samples(24, load), None, num_workers=3, worker_init_fn=ignore_all)
    with warnings.catch_warnings(record=True, action="always") as said:
        filters = list(warnings.filters)
        for index, caught in enumerate(loader):
            warnings.warn("step", stacklevel=1)
            assert caught == ([] if index % 2 else [f"sample {index}"])
        assert warnings.filters == filters
    assert [str(each.message) for each in said if "create" not in str(each)] == ["step"] * 24


def test_a_workers_warning_reaches_the_programs_handler():
    def load(dataset, index):
        with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
            warnings.warn("inside", stacklevel=1)
        return warnings.warn("outside", stacklevel=1) or 0

    with pytest.warns(UserWarning, match="outside"):
        list(DataLoader(Samples(2, load), num_workers=1))


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="no thread is given a loop on demand")
@pytest.mark.filterwarnings("ignore:There is no current event loop")
def test_each_worker_has_an_event_loop_that_closes_with_it():
    loops = shared(set())

    def load(dataset, index):
        loops.add(asyncio.get_event_loop())
        return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0.002, index))

    assert list(DataLoader(Samples(8, load), None, num_workers=2)) == list(range(8))
    assert [loop.is_closed() for loop in loops] == [True, True]
    errors = []
    thread = threading.Thread(target=lambda: errors.append(pytest.raises(RuntimeError, load, 0, 0)))
    thread.start(), thread.join()
    assert errors


def test_an_event_loop_on_the_dataset():
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        dataset = Samples(8, lambda _, index: loop.run_until_complete(asyncio.sleep(0.002, index)))
        assert list(DataLoader(dataset, None, num_workers=2)) == list(range(8))


def test_workers_inherit_autocast():
    with torch.autocast("cpu"):
        assert_matches_fork(lambda: Samples(4, lambda *_: torch.ones(2, 2) @ torch.ones(2, 2)))
