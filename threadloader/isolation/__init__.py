"""Gives a worker thread what a forked worker has: its own worker info, random state and dataset."""

# Importing these declares their patches.
from . import (  # noqa: F401
    library_patches,
    random_patches,
    signals,
    torch_patches,
    torch_random,
    transformers_patches,
)
