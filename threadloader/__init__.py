"""A drop-in replacement for torch's DataLoader that uses threads and never worker processes."""

from . import datasets, transforms
from .loader import DataLoader
from .vision.fused import fuse

__all__ = ["DataLoader", "datasets", "fuse", "transforms"]
__version__ = "0.1.0"
