"""A drop-in replacement for torch's DataLoader that uses threads and never worker processes."""

from . import transforms
from .vision.fused import fuse

__all__ = ["fuse", "transforms"]
__version__ = "0.1.0"
