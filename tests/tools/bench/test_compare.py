from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from threadloader.tools.bench import BenchError
from threadloader.tools.bench.compare import THREADLOADER, TORCH, Runner
from threadloader.tools.bench.measure import measure_memory


@pytest.mark.parametrize("contender", [TORCH, THREADLOADER], ids=lambda contender: contender.name)
def test_a_failure_is_one_line_that_names_the_loader_and_the_file(workload, tmp_path, contender):
    (tmp_path / "cats").mkdir()
    (tmp_path / "cats" / "broken.jpg").write_text("not a picture")
    # On this thread: a fork from another one hangs if PyAV has run here.
    executor = SimpleNamespace(submit=lambda *call: SimpleNamespace(result=partial(*call)))
    with pytest.raises(BenchError) as raised:
        Runner(contender, executor).call(measure_memory, replace(workload, folder=tmp_path), 1)
    assert raised.match(rf"\A{contender.name} failed: .*broken\.jpg.*\Z")
