"""This process's place in a distributed run."""

import os

from torch import distributed


def rank_and_world_size() -> tuple[int, int]:
    """From the process group, or before there is one from the launcher's variables."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() else 0, max(int(size), 1) if size.isdecimal() else 1
