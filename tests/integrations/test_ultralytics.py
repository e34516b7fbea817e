"""ultralytics's InfiniteDataLoader under install()."""

from importlib.util import find_spec

import pytest

from tests.loaders import run_script


@pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")
def test_close_ends_the_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    script = """
        from ultralytics.data.build import InfiniteDataLoader
        from tests.integrations.checks import indices, no_processes, numbers
        from tests.loaders import eventually, worker_threads
        import threadloader

        loader = InfiniteDataLoader(numbers(), 4, num_workers=2)
        with threadloader.install(), no_processes():
            for _ in range(2):
                assert indices(loader) == list(range(12)) and worker_threads()
                loader.close()
                assert eventually(lambda: not worker_threads())
                loader.reset()
    """
    run_script(script)  # on import it replaces functions of Pillow, OpenCV and torch
