"""Install the peers, each into a folder of its own, leaving the environment as it is."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

PEERS_FOLDER = Path(__file__).resolve().parents[2] / ".venv-peers"

# folder name: (requirement, what it needs from the system)
PEERS = {
    "pillow-simd": ("pillow-simd", "x86 with AVX2, a C compiler, libjpeg-turbo and zlib headers"),
    "dali": ("nvidia-dali-cuda130", "Linux; no GPU"),
    "spdl": ("spdl", "a platform that SPDL has wheels for"),
    "turboloader": ("turboloader", "a platform that TurboLoader has wheels for"),
}


def how_to_get(peer: str) -> str:
    return f"run `python -m perf.peers.install {peer}` (needs {PEERS[peer][1]})"


def install(peer: str) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade"]
    command += ["--target", str(PEERS_FOLDER / peer), PEERS[peer][0]]
    environment = dict(os.environ)
    if peer == "pillow-simd":
        # Its default build stops at SSE4, and a cached wheel may be such a build.
        environment["CC"] = f"{environment.get('CC', 'cc')} -mavx2"
        command.append("--no-cache-dir")
    return subprocess.run(command, env=environment).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m perf.peers.install", description=__doc__)
    parser.add_argument("peers", nargs="*", help=f"any of {', '.join(PEERS)} (default: all)")
    peers = parser.parse_args().peers or list(PEERS)
    if unknown := set(peers) - set(PEERS):
        parser.error(f"unknown peer {', '.join(unknown)}; choose from {', '.join(PEERS)}")

    status = 0
    for peer in peers:
        print(f"Installing {peer} into {PEERS_FOLDER / peer}", flush=True)
        if not install(peer):
            print(f"Could not install {peer}. It needs {PEERS[peer][1]}.", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
