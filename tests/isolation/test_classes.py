"""Tools that read a model's code, while workers use that model's class and module."""

import inspect
import io
import pdb
import pickle
import traceback

import pytest
import torch

from tests.loaders import Samples, run_script
from threadloader import DataLoader

SCALE = 2.0


def scaled(values):
    return values * 2


class Model(torch.nn.Module):
    sizes = [1, 2]

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    @property
    def width(self) -> int:
        return 2

    @staticmethod
    def shift(values):
        return values + 1

    def forward(self, values):
        return self.shift(scaled(self.layer(values))) * self.width


@pytest.fixture
def model():
    model = Model()
    dataset = Samples(99, lambda *_: model(torch.ones(2)).detach())
    batches = iter(DataLoader(dataset, None, num_workers=2))
    assert torch.equal(next(batches), model(torch.ones(2)))
    yield model
    assert torch.equal(next(batches), model(torch.ones(2)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        torch.fx.symbolic_trace,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
    ids=["script", "compile", "fx", "pickle"],
)
def test_the_model_converts(convert, model):
    assert torch.equal(convert(model)(torch.ones(2)), model(torch.ones(2)))


class Config:
    sizes = [1, 2]

    @classmethod
    def doubled(cls, values):
        return values * cls.sizes[1]


def test_a_class_of_settings_that_both_use():
    batches = iter(DataLoader(Samples(99, lambda _, i: Config.doubled(i)), None, num_workers=2))
    assert [next(batches), next(batches)] == [0, 2] and vars(Config)["sizes"] == [1, 2]
    step = torch.compile(
        lambda x: Config.doubled(x) * Config.sizes[1], backend="eager", fullgraph=True
    )
    assert step(torch.ones(1)) == 4


def test_a_traceback_shows_the_lines_that_ran():
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(Samples(1, lambda _, index: 1 / index), num_workers=1))
    frames = [each for each in traceback.extract_tb(caught.tb) if each.name == "__getitem__"]
    assert [each.line for each in frames] == [
        "{call_through_threadloader}",
        "return self.load(self, index)",
    ]


def test_the_debugger_shows_it(model):
    shown = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("p self.sizes, SCALE\nc\n"), stdout=shown, nosigint=True)
    debugger.use_rawinput = False
    debugger.rcLines = [f"tbreak {__file__}:{inspect.getsourcelines(Model.forward)[1] + 1}", "c"]
    debugger.runcall(model.forward, torch.ones(2))
    assert "return self.shift" in shown.getvalue() and "([1, 2], 2.0)" in shown.getvalue()


def test_coverage_counts_the_lines_that_workers_run(tmp_path):
    pytest.importorskip("coverage")
    (tmp_path / "rows.py").write_text(
        "class Rows:\n    calls = 0\n    def __len__(self):\n        return 2\n"
        "    def __getitem__(self, index):\n        Rows.calls += 1\n        if index > 9:\n"
        "            return -1\n        return index\n"
    )
    source = f"""
        import sys, coverage
        from threadloader import DataLoader
        sys.path.insert(0, {str(tmp_path)!r})
        measure = coverage.Coverage(data_file=None, include="*/rows.py")
        with measure.collect():
            import rows
            list(DataLoader(rows.Rows(), num_workers=2))
        print(measure.analysis(rows.__file__)[2])
    """
    assert run_script(source) == "[8]\n"
