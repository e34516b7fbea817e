from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Look up real files, which lie beside the checkout, or skip the test."""

    def find(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"needs the real files in ../shared/data/{name}")
        return SHARED_DATA / name

    return find
