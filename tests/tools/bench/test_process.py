import multiprocessing
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

from threadloader.tools.bench.process import own_process


def test_the_process_has_its_own_packages_and_the_usual_start_method(tmp_path):
    (tmp_path / "side_package.py").write_text("ANSWER = 42")
    with own_process(tmp_path) as process:
        assert process.submit(os.getpid).result() != os.getpid()
        assert process.submit(pkgutil.resolve_name, "side_package:ANSWER").result() == 42
        method = process.submit(eval, "__import__('multiprocessing').get_start_method()").result()
    assert method == multiprocessing.get_all_start_methods()[0]
    assert str(tmp_path) not in sys.path


KILLED_PARENT = """
import os
from threadloader.tools.bench.process import own_process

with own_process() as process:
    print(process.submit(abs, -7).result(), flush=True)
    os._exit(0)
"""


def test_the_process_ends_when_its_parent_is_killed():
    # The pipes reach their end only when every process that inherited them has gone.
    command = [sys.executable, "-c", KILLED_PARENT]
    ended = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, timeout=120)
    assert ended.stdout.strip() == b"7"
