"""One file for each library that builds or drives loaders, and `convert`, `install` and `run`."""

from . import accelerate, lightning, opacus  # noqa: F401  Importing them declares their patches.
