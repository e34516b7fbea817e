"""Who takes part, and whether each can run here."""

import importlib.metadata
from functools import partial
from pathlib import Path

from perf.peers.cached import start_cached
from perf.peers.dali import start_dali
from perf.peers.install import PEERS, PEERS_FOLDER, how_to_get
from perf.peers.spdl import start_spdl
from perf.peers.tensor_decoding import start_tensor_decoding
from perf.peers.turboloader import start_turboloader
from threadloader.tools.bench import BenchError
from threadloader.tools.bench.compare import THREADLOADER, Contender, Runner
from threadloader.tools.bench.loaders import start_torch

BASELINE = Contender("torch, Pillow", start_torch)
CACHED = Contender("threadloader, cached", start_cached)
_WITH_CENTRE_CROP = [
    Contender("torch, Pillow-SIMD", start_torch, PEERS_FOLDER / "pillow-simd"),
    Contender("torch, v2 tensors", start_tensor_decoding),
    Contender("SPDL", start_spdl, PEERS_FOLDER / "spdl"),
    Contender("DALI on CPU", start_dali, PEERS_FOLDER / "dali"),
]
_TURBO = Contender("TurboLoader", start_turboloader, PEERS_FOLDER / "turboloader")
_TURBO_CACHED = Contender(
    "TurboLoader, cached", partial(start_turboloader, cached=True), _TURBO.packages
)
# By recipe.
CONTENDERS = {
    "train": [BASELINE, *_WITH_CENTRE_CROP, _TURBO, THREADLOADER, _TURBO_CACHED, CACHED],
    "eval": [BASELINE, *_WITH_CENTRE_CROP, THREADLOADER, CACHED],
    "squash": [BASELINE, _TURBO, THREADLOADER, _TURBO_CACHED, CACHED],
}

_MODULES = {
    "pillow-simd": "PIL",
    "spdl": "spdl.pipeline",
    "dali": "nvidia.dali",
    "turboloader": "turboloader",
}


def our_match(name: str) -> str:
    """The form of this loader that a contender is to be compared with."""
    return CACHED.name if name.endswith("cached") else THREADLOADER.name


def why_missing(runner: Runner) -> str | None:
    """What keeps a separately installed peer from running, and the remedy."""
    packages = runner.contender.packages
    if packages is None:
        return None
    try:
        runner.call(_import_peer, packages)
    except BenchError as error:
        return f"{error.__cause__}; {how_to_get(packages.name)}"
    return None


def peer_versions() -> list[str]:
    found = (
        distribution
        for peer in _MODULES
        for distribution in importlib.metadata.distributions(path=[str(PEERS_FOLDER / peer)])
        if distribution.name.lower() == PEERS[peer][0]
    )
    return [f"{distribution.name} {distribution.version}" for distribution in found]


def _import_peer(_start, packages: Path) -> None:
    if not packages.is_dir():
        raise ImportError("not installed")
    module = importlib.import_module(_MODULES[packages.name])
    # Plain Pillow answers to the same name, and must not be timed as Pillow-SIMD.
    if not Path(module.__file__).is_relative_to(packages):
        raise ImportError(f"{module.__name__} is not the one in {packages}")
