"""This loader with `cache=`, from its second pass over the photos on."""

import contextlib
import itertools
import math

from threadloader import DataLoader
from threadloader.tools.bench.loaders import loader_arguments
from threadloader.tools.bench.workload import Workload


@contextlib.contextmanager
def start_cached(workload: Workload):
    with contextlib.closing(DataLoader(**loader_arguments(workload), cache="2GB")) as loader:
        one_pass = math.ceil(len(workload.indices()) / workload.batch_size)
        for _ in itertools.islice(loader, one_pass):
            pass
        yield iter(loader)
