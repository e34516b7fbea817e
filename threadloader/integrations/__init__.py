"""One file for each library that builds or drives loaders, and `convert`, `install` and `run`."""
