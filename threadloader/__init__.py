"""A drop-in replacement for torch's DataLoader that uses threads and never worker processes."""

from . import datasets, transforms
from .images.fused import fuse
from .integrations.conversion import convert
from .integrations.installation import install
from .isolation.sharing import shared
from .loader import DataLoader
from .tools.verify.report import verify

__all__ = ["DataLoader", "convert", "datasets", "fuse", "install", "shared", "transforms", "verify"]
__version__ = "0.1.0"
