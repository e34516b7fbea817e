"""Runs examples/imagenet.py, notes the labels of each step, and may kill it at one of them.

watched_example.py LOG_FOLDER KILL_AT_STEP [the example's arguments]
"""

import itertools
import os
import runpy
import signal
import sys
from pathlib import Path

import torch.nn.functional as F

from tests.integrations.checks import ROOT, no_processes


def watch(log, fatal_step):
    cross_entropy, steps = F.cross_entropy, itertools.count(1)

    def watched(scores, labels):
        if next(steps) == fatal_step and os.environ["RANK"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        print(*labels.tolist(), file=log, flush=True)
        return cross_entropy(scores, labels)

    F.cross_entropy = watched


if __name__ == "__main__":
    folder, fatal_step = Path(sys.argv.pop(1)), int(sys.argv.pop(1))
    with open(folder / f"labels{os.environ['RANK']}", "w") as log, no_processes():
        watch(log, fatal_step)
        runpy.run_path(str(ROOT / "examples" / "imagenet.py"), run_name="__main__")
