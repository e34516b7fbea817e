from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from threadloader.tools.bench import BenchError
from threadloader.tools.bench.compare import THREADLOADER, TORCH, Runner
from threadloader.tools.bench.measure import measure_memory


@pytest.mark.parametrize("contender", [TORCH, THREADLOADER], ids=lambda contender: contender.name)
def test_a_failure_is_one_line_that_names_the_loader_and_the_file(workload, tmp_path, contender):
    (tmp_path / "cats").mkdir()
    (tmp_path / "cats" / "broken.jpg").write_text("not a picture")
    with ThreadPoolExecutor(1) as executor, pytest.raises(BenchError) as raised:
        Runner(contender, executor).call(measure_memory, replace(workload, folder=tmp_path), 1)
    assert raised.match(rf"\A{contender.name} failed: .*broken\.jpg.*\Z")
