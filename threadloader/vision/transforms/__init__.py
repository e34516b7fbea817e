"""The classes behind `threadloader.transforms`."""
