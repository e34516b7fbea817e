"""One file for each library that builds or drives loaders, and `convert`, `install` and `run`."""

from . import accelerate, h5py, lightning, opacus  # noqa: F401  They declare their patches.
