import pytest

from threadloader.tools.bench.photos import write_photos
from threadloader.tools.bench.workload import Workload


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    write_photos(folder, 5)
    return folder


@pytest.fixture
def workload(photos):
    return Workload(photos, "eval", workers=2, batch_size=3, library="torchvision")
