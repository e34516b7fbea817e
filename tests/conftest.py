import gc
import shutil
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from torch.utils.data._utils.collate import default_collate_fn_map

from tests import s3

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each later collection would walk all the libraries that the tests import


@pytest.fixture(scope="module", autouse=True)
def torchs_own_collation():
    """MONAI registers a collator for the whole process, which rules out the whole-batch routes."""
    with mock.patch.dict(default_collate_fn_map):
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Look up real files, which lie beside the checkout, or skip the test."""

    def find(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"needs the real files in ../shared/data/{name}")
        return SHARED_DATA / name

    return find


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """A real S3 server, with a bucket named `data`."""
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH; .ci/run installs it")
    with s3.seaweedfs(tmp_path_factory.mktemp("s3")) as endpoint, pytest.MonkeyPatch.context() as m:
        for name, value in s3.environment(endpoint).items():
            m.setenv(name, value)
        s3.client(endpoint).mkdir("data")
        yield endpoint
